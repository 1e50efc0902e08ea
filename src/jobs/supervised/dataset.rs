//! The training and the held-out sequences: rows, or windows of a stream.

use std::collections::HashSet;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::cast_slice;
use memmap2::Mmap;
use serde_json::Value;

use super::settings::{DataSettings, JobKind};
use super::step::{Example, Partner};
use crate::console::print_warning;
use crate::data::documents::{list_document_files, write_documents};
use crate::data::pipeline::TextPipeline;
use crate::data::records::list_data_files;
use crate::data::sequences::SequenceEncoder;
use crate::data::token_cache::{StreamKeys, TokenCache};
use crate::data::token_file::{Token, TokenFile, TokenWriter, count_targets};
use crate::formats::json::JsonObject;
use crate::jobs::held_out::apply_fraction;
use crate::train::Cache;

pub struct Dataset {
    pub tokens: TokenFile,
    /// Not empty.
    pub training: Split,
    pub held_out: Split,
}

/// Records, as ranges of the dataset's tokens.
#[derive(Default)]
pub struct Split {
    ranges: Vec<Range<usize>>,
    /// A record is two ranges: the chosen and the rejected sequence.
    is_paired: bool,
    has_windows: bool,
}

/// What one flag's files contain.
enum Content {
    Rows(Vec<Range<usize>>),
    Documents(Vec<Range<usize>>),
    /// One for each of the job's `StreamKeys`.
    Streams(Vec<Range<usize>>),
}

fn get_stream_keys(job: JobKind) -> &'static [StreamKeys] {
    match job {
        JobKind::Pretrain => &[StreamKeys("sequence", None)],
        JobKind::Sft => &[StreamKeys("sequence", Some("loss_mask"))],
        JobKind::Dpo => &[StreamKeys("chosen", Some("chosen_mask")), StreamKeys("rejected", Some("rejected_mask"))],
    }
}

/// Returns the files that `job` reads for `paths`.
pub fn list_files(job: JobKind, paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    match TokenCache::open(paths)? {
        Some(cache) => Ok(cache.list_files(get_stream_keys(job))),
        None if job == JobKind::Pretrain => list_document_files(paths),
        None => list_data_files(paths),
    }
}

impl Dataset {
    /// In the cache: the tokens, the ranges of both splits, and whether each has windows.
    pub const ARRAY_COUNT: usize = 4;

    /// Validates and tokenizes all data. `config` is the model's, as far as it is known.
    pub fn load(settings: &DataSettings, pipeline: &TextPipeline, config: &JsonObject) -> Result<Self> {
        let loader = Loader { settings, pipeline, config };
        let mut writer = TokenWriter::create()?;
        let mut training = loader.write_content(&settings.data, &mut writer)?;
        let (held_out, flag) = match &settings.eval_data[..] {
            [] => ((settings.eval_fraction > 0.0).then(|| loader.take_end(&mut training)), "--eval-fraction"),
            paths => (Some(loader.write_content(paths, &mut writer)?), "--eval-data"),
        };
        let mut tokens = writer.finish()?;
        if let Some(is_shortest_first) = settings.is_shortest_first {
            let Content::Documents(documents) = &training else {
                bail!("difficulty_curriculum sorts documents, and a token cache has none; pass text as --data");
            };
            tokens = sort_documents(&tokens, documents.clone(), is_shortest_first)?;
        }
        let create_split =
            |content, stride, name: &str| loader.create_split(content, stride, &tokens).context(name.to_owned());
        let name = if held_out.is_some() { &format!("--data, without what {flag} holds out") } else { "--data" };
        let mut training = create_split(training, settings.stride, name)?;
        let held_out = held_out.map(|content| create_split(content, settings.block_size, flag));
        let held_out = held_out.transpose()?.unwrap_or_default();
        if !training.has_windows {
            training.remove_duplicates(&held_out, &tokens);
            ensure!(!training.ranges.is_empty(), "no training row is left: every row of --data is held out by {flag}");
        }
        Ok(Self { tokens, training, held_out })
    }

    pub fn save_arrays(&self, cache: &Cache<{ Self::ARRAY_COUNT }>) {
        let splits = [&self.training, &self.held_out];
        let [training, held_out] =
            splits.map(|split| Vec::from_iter(split.ranges.iter().map(|range| [range.start as u64, range.end as u64])));
        let has_windows = splits.map(|split| u8::from(split.has_windows));
        cache.save([cast_slice(&self.tokens), cast_slice(&training), cast_slice(&held_out), &has_windows]);
    }

    /// The inverse of `save_arrays`.
    pub fn decode_arrays(job: JobKind, [tokens, training, held_out, has_windows]: [Mmap; Self::ARRAY_COUNT]) -> Self {
        let decode_split = |bytes: &[u8], index: usize| Split {
            ranges: cast_slice(bytes).iter().map(|&[start, end]: &[u64; 2]| start as usize..end as usize).collect(),
            is_paired: job == JobKind::Dpo,
            has_windows: has_windows[index] != 0,
        };
        Self { tokens: TokenFile(tokens), training: decode_split(&training, 0), held_out: decode_split(&held_out, 1) }
    }

    /// Returns the most tokens that a sequence has.
    pub fn get_max_length(&self) -> usize {
        self.training.ranges.iter().chain(&self.held_out.ranges).map(Range::len).max().unwrap_or_default()
    }
}

/// Returns a copy of `tokens`, which start with `documents`, in which those are sorted stably by length.
fn sort_documents(tokens: &[Token], mut documents: Vec<Range<usize>>, is_shortest_first: bool) -> Result<TokenFile> {
    let (mut writer, rest) = (TokenWriter::create()?, documents.last().map_or(0, |last| last.end)..tokens.len());
    documents.sort_by_key(|range| if is_shortest_first { range.len() } else { usize::MAX - range.len() });
    documents.into_iter().chain([rest]).try_for_each(|range| writer.append(&tokens[range]).map(drop))?;
    writer.finish()
}

impl Split {
    fn get_record_size(&self) -> usize {
        1 + usize::from(self.is_paired)
    }

    pub fn get_record_count(&self) -> usize {
        self.ranges.len() / self.get_record_size()
    }

    /// A pair's `reference` is 0.
    pub fn get_example<'a>(&self, tokens: &'a [Token], index: usize) -> Example<'a> {
        let get_sequence = |side: usize| &tokens[self.ranges[index * self.get_record_size() + side].clone()];
        let partner = self.is_paired.then(|| Partner::Rejected { tokens: get_sequence(1), reference: 0.0 });
        Example { tokens: get_sequence(0), partner, is_window: self.has_windows && !self.is_paired }
    }

    fn remove_duplicates(&mut self, held_out: &Self, tokens: &[Token]) {
        let get_content =
            |record: &[Range<usize>]| record.iter().map(|range| &tokens[range.clone()]).collect::<Vec<_>>();
        let excluded: HashSet<_> = held_out.ranges.chunks(held_out.get_record_size()).map(get_content).collect();
        if excluded.is_empty() {
            return;
        }
        let (record_count, records) = (self.get_record_count(), self.ranges.chunks(self.get_record_size()));
        self.ranges = records.filter(|record| !excluded.contains(&get_content(record))).flatten().cloned().collect();
        if let count @ 1.. = record_count - self.get_record_count() {
            print_warning(format_args!("{count} training rows are dropped, since they equal held-out rows"));
        }
    }
}

struct Loader<'a> {
    settings: &'a DataSettings,
    pipeline: &'a TextPipeline,
    config: &'a JsonObject,
}

impl Loader<'_> {
    fn is_paired(&self) -> bool {
        self.settings.job == JobKind::Dpo
    }

    fn get_pad_id(&self) -> Result<Option<u32>> {
        let tokenizer = &self.pipeline.tokenizer;
        let (pad_id, eos_id) = (tokenizer.get_special_id("pad_token")?, tokenizer.get_special_id("eos_token")?);
        // Where the pad token is the EOS token, only the mask tells them apart.
        Ok(pad_id.filter(|_| self.is_paired() && pad_id != eos_id))
    }

    fn write_content(&self, paths: &[PathBuf], writer: &mut TokenWriter) -> Result<Content> {
        let Self { settings, pipeline, config } = *self;
        let vocab_size =
            config.get("vocab_size").and_then(Value::as_u64).map_or(i32::MAX as usize, |size| size as usize);
        if let Some(cache) = TokenCache::open(paths)? {
            let (keys, pad_id) = (get_stream_keys(settings.job).iter(), self.get_pad_id()?);
            let streams = keys.map(|&keys| cache.write_stream(keys, (pad_id, vocab_size), writer));
            let streams = streams.collect::<Result<Vec<_>>>()?;
            let (first, last) = (streams[0].len(), streams[streams.len() - 1].len());
            ensure!(first == last, "chosen has {first} values and rejected has {last}; pad each side to --block-size");
            return Ok(Content::Streams(streams));
        }
        if settings.job != JobKind::Pretrain {
            let encoder =
                SequenceEncoder { pipeline, is_paired: self.is_paired(), max_length: settings.max_seq_len, vocab_size };
            return encoder.write_rows(paths, writer).map(Content::Rows);
        }
        let config_id = config.get("eos_token_id").and_then(|ids| ids.get(0).unwrap_or(ids).as_u64());
        let eos_id =
            config_id.and_then(|id| u32::try_from(id).ok()).or(pipeline.tokenizer.get_special_id("eos_token")?);
        let eos_id = eos_id.context("no EOS token separates the documents; pass --set eos_token_id=ID")?;
        write_documents(paths, &pipeline.tokenizer, (eos_id, vocab_size), writer).map(Content::Documents)
    }

    /// Removes and returns the last `--eval-fraction` of `content`, in whole records.
    fn take_end(&self, content: &mut Content) -> Content {
        let count_held_out =
            |count: usize, unit: usize| unit * apply_fraction(self.settings.eval_fraction, count / unit);
        let split_off = |ranges: &mut Vec<_>, unit| ranges.split_off(ranges.len() - count_held_out(ranges.len(), unit));
        match content {
            Content::Rows(ranges) => Content::Rows(split_off(ranges, 1 + usize::from(self.is_paired()))),
            Content::Documents(ranges) => Content::Documents(split_off(ranges, 1)),
            Content::Streams(streams) => {
                let unit = if self.is_paired() { self.settings.block_size } else { 1 };
                let take_end = |stream: &mut Range<usize>| {
                    let start = stream.start + stream.len() / unit * unit - count_held_out(stream.len(), unit);
                    start..std::mem::replace(&mut stream.end, start)
                };
                Content::Streams(streams.iter_mut().map(take_end).collect())
            }
        }
    }

    fn create_split(&self, content: Content, stride: usize, tokens: &[Token]) -> Result<Split> {
        let (is_paired, block_size) = (self.is_paired(), self.settings.block_size);
        let streams = match content {
            Content::Rows(ranges) => return Ok(Split { ranges, is_paired, has_windows: false }),
            Content::Documents(documents) => {
                vec![documents.first().zip(documents.last()).map_or(0..0, |(first, last)| first.start..last.end); 1]
            }
            Content::Streams(streams) => streams,
        };
        let (token_count, length) = (streams[0].len(), block_size + usize::from(!is_paired));
        ensure!(
            token_count >= length,
            "{token_count} tokens do not fill a window of {length}; lower --block-size or add data"
        );
        let offsets = (0..=token_count - length).step_by(stride);
        let windows = offsets
            .flat_map(|offset| streams.iter().map(move |stream| stream.start + offset..stream.start + offset + length));
        let mut split = Split { ranges: windows.collect(), is_paired, has_windows: true };
        if is_paired {
            for (index, pair) in split.ranges.as_chunks_mut::<2>().0.iter_mut().enumerate() {
                ensure!(
                    tokens[pair[0].start].id() == tokens[pair[1].start].id(),
                    "the two sides of window {index} start with different tokens, so they are not a pair; \
                     set --block-size and --stride to the length that each side is padded to"
                );
                // What follows the last target is padding.
                for range in pair {
                    range.end = range.start
                        + 1
                        + tokens[range.clone()].iter().rposition(|token| token.is_target()).unwrap_or(0);
                }
            }
        }
        let has_loss = |record: &[Range<usize>]| record.iter().all(|range| count_targets(&tokens[range.clone()]) > 0);
        ensure!(
            split.ranges.chunks(split.get_record_size()).any(has_loss),
            "the masks leave no window with a loss token"
        );
        Ok(split)
    }
}
