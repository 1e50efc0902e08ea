//! Tokenized data in a mapped file, so that memory does not grow with the corpus.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Deref;

use anyhow::{Context, Result};
use memmap2::Mmap;

const REMEDY: &str =
    "cannot write the temporary file of tokens; set TMPDIR to a directory with 4 free bytes a token and GPU";

/// A token id, and whether the loss covers its prediction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Token(u32);

impl Token {
    const TARGET_BIT: u32 = 1 << 31;

    pub fn new(id: u32, is_target: bool) -> Self {
        assert!(id < Self::TARGET_BIT, "token id {id} is out of range");
        Self(id | if is_target { Self::TARGET_BIT } else { 0 })
    }

    pub fn id(self) -> u32 {
        self.0 & !Self::TARGET_BIT
    }

    pub fn is_target(self) -> bool {
        self.0 & Self::TARGET_BIT != 0
    }
}

/// Returns the number of predictions in the loss. Nothing predicts the first token.
pub fn count_targets(sequence: &[Token]) -> usize {
    sequence.iter().skip(1).filter(|token| token.is_target()).count()
}

pub struct TokenWriter {
    file: BufWriter<File>,
    token_count: usize,
}

impl TokenWriter {
    /// The file has no name, so it disappears with the process.
    pub fn create() -> Result<Self> {
        // /tmp is often held in memory.
        let on_disk = std::env::var_os("TMPDIR").is_none().then(|| tempfile::tempfile_in("/var/tmp").ok());
        let file = on_disk.flatten().map_or_else(tempfile::tempfile, Ok).context(REMEDY)?;
        Ok(Self { file: BufWriter::with_capacity(1 << 20, file), token_count: 0 })
    }

    pub fn token_count(&self) -> usize {
        self.token_count
    }

    /// Returns the range that `tokens` have in the file.
    pub fn append(&mut self, tokens: &[Token]) -> Result<std::ops::Range<usize>> {
        self.file.write_all(bytemuck::cast_slice(tokens)).context(REMEDY)?;
        self.token_count += tokens.len();
        Ok(self.token_count - tokens.len()..self.token_count)
    }

    pub fn finish(mut self) -> Result<TokenFile> {
        self.file.flush().context(REMEDY)?;
        // SAFETY: no other handle can reach the file, and this one is dropped.
        Ok(TokenFile(unsafe { Mmap::map(self.file.get_ref()) }.context(REMEDY)?))
    }
}

pub struct TokenFile(pub Mmap);

impl Deref for TokenFile {
    type Target = [Token];

    fn deref(&self) -> &[Token] {
        bytemuck::cast_slice(&self.0)
    }
}
