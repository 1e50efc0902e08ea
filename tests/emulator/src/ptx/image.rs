//! Selects the PTX of a module image, with the compatibility rules of the real driver.

use std::ffi::CStr;
use std::slice;

use crate::device::DEVICE;
use crate::error::{Result, ensure, error};

const FATBIN_MAGIC: [u8; 4] = 0xBA55_ED50_u32.to_le_bytes();
const PTX_ENTRY: u16 = 1;

fn read_field<const SIZE: usize>(bytes: &[u8], offset: usize) -> Result<[u8; SIZE]> {
    let field = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    field.copied().ok_or_else(|| error!(InvalidImage, "the fatbin is truncated"))
}

/// The first word after `directive`.
fn find_directive<'a>(text: &'a str, directive: &str) -> Result<&'a str> {
    let value = text.lines().find_map(|line| line.strip_prefix(directive)?.split_whitespace().next());
    value.ok_or_else(|| error!(InvalidImage, "the image has no {directive} directive: expected uncompressed PTX"))
}

/// The first driver version that can compile PTX ISA `version`.
fn get_required_driver_version(version: &str) -> Option<u32> {
    let (major, minor) = version.split_once('.')?;
    let (major, minor): (u32, u32) = (major.parse().ok()?, minor.parse().ok()?);
    // CUDA 12.5 and 12.6 share ISA 8.5, which shifts the later minor versions.
    Some((major + 4) * 1000 + (minor + u32::from(major == 8 && minor > 5)) * 10)
}

/// The newest PTX that the device can run, and whether the fatbin also has machine code for the device.
fn search_fatbin(mut entries: &[u8]) -> Result<(&[u8], bool)> {
    let (mut best, mut has_machine_code) = (None, false);
    while !entries.is_empty() {
        let kind = u16::from_le_bytes(read_field(entries, 0)?);
        let header_size = u32::from_le_bytes(read_field(entries, 4)?) as usize;
        let entry_size = header_size + u64::from_le_bytes(read_field(entries, 8)?) as usize;
        let architecture = u32::from_le_bytes(read_field(entries, 28)?);
        ensure!(header_size > 0 && entry_size <= entries.len(), InvalidImage, "the fatbin is truncated");
        if architecture <= DEVICE.architecture {
            if kind != PTX_ENTRY {
                has_machine_code |= architecture / 10 == DEVICE.architecture / 10;
            } else if best.is_none_or(|(best_architecture, _)| architecture > best_architecture) {
                best = Some((architecture, &entries[header_size..entry_size]));
            }
        }
        entries = &entries[entry_size..];
    }
    let (_, ptx) =
        best.ok_or_else(|| error!(NoBinaryForGpu, "the fatbin has no PTX for sm_{}", DEVICE.architecture))?;
    Ok((ptx, has_machine_code))
}

/// # Safety
///
/// `image` points to a complete fatbin or to NUL-terminated text.
pub unsafe fn select_ptx(image: *const u8) -> Result<String> {
    // SAFETY: both formats have a NUL byte, and a fatbin's header gives its size.
    let (bytes, has_machine_code) = unsafe {
        let text = CStr::from_ptr(image.cast()).to_bytes();
        if text.starts_with(&FATBIN_MAGIC) {
            let byte_count = image.add(8).cast::<u64>().read_unaligned() as usize;
            search_fatbin(slice::from_raw_parts(image.add(16), byte_count))?
        } else {
            (text, false)
        }
    };
    let text = String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();

    let target = find_directive(&text, ".target")?;
    let architecture = target.trim_matches(|character: char| !character.is_ascii_digit()).parse::<u32>();
    let is_runnable = architecture.is_ok_and(|architecture| architecture <= DEVICE.architecture);
    ensure!(is_runnable, InvalidPtx, "PTX for {target} cannot run on sm_{}", DEVICE.architecture);

    let version = find_directive(&text, ".version")?;
    let required = get_required_driver_version(version).ok_or_else(|| error!(InvalidPtx, "bad .version {version}"))?;
    let actual = DEVICE.driver_version;
    // Machine code runs on every driver of the same major version; PTX only on one that is at least as new.
    ensure!(
        required <= actual || (has_machine_code && required / 1000 == actual / 1000),
        UnsupportedPtxVersion,
        "PTX ISA {version} needs driver version {required}, the driver is {actual}"
    );
    Ok(text)
}
