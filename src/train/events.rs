//! The numbers of the logs as TensorBoard events: `Event` protocol buffers in a TFRecord file.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};

use crate::console::print_warning;
use crate::formats::atomic::list_directory;

const DIRECTORY_NAME: &str = "tensorboard";
/// TensorBoard reads the files that have `tfevents` in their names, in the order of those.
const NAME_PREFIX: &str = "events.out.tfevents.";
const NAME_SUFFIX: &str = ".retort";

// The field numbers in TensorFlow's event.proto and summary.proto.
const EVENT_WALL_TIME: u8 = 1;
const EVENT_STEP: u8 = 2;
const EVENT_FILE_VERSION: u8 = 3;
const EVENT_SUMMARY: u8 = 5;
const SUMMARY_VALUE: u8 = 1;
const VALUE_TAG: u8 = 1;
const VALUE_SIMPLE_VALUE: u8 = 2;

/// The logs have the same numbers, so a failure only warns, and ends the events.
pub struct EventWriter {
    path: PathBuf,
    file: Option<File>,
}

impl EventWriter {
    /// Replaces the run's events by an empty file. Its name is new, so that a running TensorBoard reads it from the start.
    pub fn create(run_path: &Path) -> Self {
        let directory = run_path.join(DIRECTORY_NAME);
        let path = directory.join(format!("{NAME_PREFIX}{:.6}{NAME_SUFFIX}", get_wall_time()));
        let create_file = || {
            fs::create_dir_all(&directory)?;
            for path in list_directory(&directory)? {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                if name.starts_with(NAME_PREFIX) && name.ends_with(NAME_SUFFIX) {
                    fs::remove_file(&path)?;
                }
            }
            Ok(File::create_new(&path)?)
        };
        let mut writer = Self { file: check_result(create_file(), &path), path };
        writer.append_event(&encode_bytes(EVENT_FILE_VERSION, b"brain.Event:2"));
        writer
    }

    pub fn append_scalars(&mut self, step: usize, scalars: impl Iterator<Item = (String, f64)>) {
        let encode_value = |(tag, value): (String, f64)| {
            let number = encode_field(VALUE_SIMPLE_VALUE, WireType::Fixed32, &(value as f32).to_le_bytes());
            encode_bytes(SUMMARY_VALUE, &[encode_bytes(VALUE_TAG, tag.as_bytes()), number].concat())
        };
        let summary = encode_bytes(EVENT_SUMMARY, &Vec::from_iter(scalars.flat_map(encode_value)));
        self.append_event(&[encode_field(EVENT_STEP, WireType::Varint, &encode_varint(step)), summary].concat());
    }

    fn append_event(&mut self, fields: &[u8]) {
        let Some(mut file) = self.file.take() else { return };
        let wall_time = encode_field(EVENT_WALL_TIME, WireType::Fixed64, &get_wall_time().to_le_bytes());
        let result = file.write_all(&encode_record(&[&wall_time, fields].concat()));
        self.file = check_result(result.map(|()| file).map_err(Into::into), &self.path);
    }
}

fn check_result(result: Result<File>, path: &Path) -> Option<File> {
    let result = result.with_context(|| format!("cannot write {}", path.display()));
    result.inspect_err(|error| print_warning(format_args!("{error:#}; TensorBoard gets no more events"))).ok()
}

fn get_wall_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

enum WireType {
    Varint = 0,
    Fixed64 = 1,
    LengthDelimited = 2,
    Fixed32 = 5,
}

fn encode_varint(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

/// `number` is below 16, so that the key is one byte.
fn encode_field(number: u8, wire_type: WireType, payload: &[u8]) -> Vec<u8> {
    [&[number << 3 | wire_type as u8], payload].concat()
}

fn encode_bytes(number: u8, bytes: &[u8]) -> Vec<u8> {
    encode_field(number, WireType::LengthDelimited, &[&encode_varint(bytes.len()), bytes].concat())
}

/// The length and the data, each followed by its masked CRC-32C.
fn encode_record(data: &[u8]) -> Vec<u8> {
    let compute_checksum = |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &compute_checksum(&length), data, &compute_checksum(data)].concat()
}
