//! The documents of pretraining: the lines of text files, and the `text` of rows.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::records::{
    Location, PARQUET_MAGIC, Record, SHARD_EXTENSIONS, has_extension, join_paths, list_shards, visit_records,
};
use super::row_encoding::encode_records;
use super::token_file::{Token, TokenWriter};
use super::tokenizer::Tokenizer;
use crate::formats::json::{BYTE_ORDER_MARK, JsonObject, abbreviate_value};

const TEXT_EXTENSION: &str = "txt";
const SNIFFED_BYTE_COUNT: u64 = 256;
const TEXT_COLUMN: &str = "text";

/// Expands each directory among `paths` into its shards, sorted by name.
pub fn list_document_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    list_shards(paths, &[&SHARD_EXTENSIONS[..], &[TEXT_EXTENSION]].concat())
}

/// Calls `visit` with every row of `paths`. A line of a text file is a row with one column.
pub(super) fn visit_documents(paths: &[PathBuf], visit: &mut dyn FnMut(Record) -> Result<()>) -> Result<()> {
    for path in list_document_files(paths)? {
        let describe = || format!("cannot read {}", path.display());
        if !is_text_file(&path).with_context(describe)? {
            visit_records(std::slice::from_ref(&path), &mut *visit)?;
            continue;
        }
        let (reader, shared_path) =
            (BufReader::new(File::open(&path).with_context(describe)?), Arc::<Path>::from(&*path));
        let mut visit_line = |line: &str, number| {
            let location = Location::Line(Arc::clone(&shared_path), number);
            // UTF-16 without a byte order mark is valid UTF-8.
            ensure!(!line.contains('\0'), "{location}: the line has a NUL byte; expected uncompressed UTF-8 text");
            let text = line.trim_start_matches(BYTE_ORDER_MARK).trim();
            visit(Record { location, fields: JsonObject::from_iter([(TEXT_COLUMN.to_owned(), text.into())]) })
        };
        let mut lines = reader.lines().zip(1..).peekable();
        while let Some((line, number)) = lines.next() {
            let line =
                line.with_context(|| format!("{}, line {number}: expected uncompressed UTF-8 text", path.display()))?;
            // CR ends a line only in a file that LF does not split.
            match number == 1 && lines.peek().is_none() {
                true => line.split('\r').zip(1..).try_for_each(|(line, number)| visit_line(line, number))?,
                false => visit_line(&line, number)?,
            }
        }
    }
    Ok(())
}

/// A pipe cannot be inspected, so it holds rows.
fn is_text_file(path: &Path) -> Result<bool> {
    if has_extension(path, &[TEXT_EXTENSION]) {
        return Ok(true);
    }
    if has_extension(path, &SHARD_EXTENSIONS) || !path.is_file() {
        return Ok(false);
    }
    let mut start = Vec::new();
    File::open(path)?.take(SNIFFED_BYTE_COUNT).read_to_end(&mut start)?;
    let text = start.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(&start).trim_ascii_start();
    let is_json = text.strip_prefix(b"[").unwrap_or(text).trim_ascii_start().starts_with(b"{");
    Ok(!is_json && !start.starts_with(PARQUET_MAGIC))
}

/// A null counts as an empty document.
pub(super) fn get_document(fields: &JsonObject) -> Result<&str> {
    match fields.get(TEXT_COLUMN) {
        Some(Value::String(text)) => Ok(text),
        Some(Value::Null) => Ok(""),
        Some(other) => bail!("text is {}; expected a string", abbreviate_value(other)),
        None => bail!(
            "the row has no text (its columns are {:?}); sft trains on chats",
            Vec::from_iter(fields.keys().take(12))
        ),
    }
}

/// Appends each document that is not empty, followed by `eos_id`. Returns their ranges.
pub fn write_documents(
    paths: &[PathBuf],
    tokenizer: &Tokenizer,
    (eos_id, vocab_size): (u32, usize),
    writer: &mut TokenWriter,
) -> Result<Vec<Range<usize>>> {
    let encode = |fields: &JsonObject| {
        let mut ids = tokenizer.encode_rendered(get_document(fields)?)?;
        ids.extend((!ids.is_empty()).then_some(eos_id));
        ids.iter().max().map_or(Ok(()), |&id| tokenizer.vocabulary.check_id(id, vocab_size))?;
        Ok(ids.into_iter().map(|id| Token::new(id, true)).collect::<Vec<_>>())
    };
    let mut documents = Vec::new();
    encode_records(
        |visit| visit_documents(paths, visit),
        encode,
        |_, tokens| {
            documents.extend(Some(writer.append(&tokens)?).filter(|range| !range.is_empty()));
            Ok(())
        },
    )?;
    ensure!(!documents.is_empty(), "{} has no text", join_paths(paths));
    Ok(documents)
}
