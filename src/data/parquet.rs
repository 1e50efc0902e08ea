//! Reads Parquet rows as JSON values.

use std::cell::Cell;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::{Arc, Once};

use anyhow::{Context, Result, anyhow};
use parquet::file::reader::SerializedFileReader;
use serde_json::Value;

use super::records::Location;

pub(super) fn visit_parquet(
    path: &Arc<Path>,
    file: File,
    visit: &mut impl FnMut(Location, Value) -> Result<()>,
) -> Result<()> {
    let rows = catch_panic(|| Ok(SerializedFileReader::new(file)?.into_iter()));
    let mut rows = rows.with_context(|| format!("{} is truncated or not in Parquet format", path.display()))?;
    for number in 1.. {
        let location = Location::Row(Arc::clone(path), number);
        let remedy = "expected an intact Parquet file that is uncompressed, Snappy or Zstandard";
        let row = catch_panic(|| Ok(rows.next().transpose()?.map(|row| row.to_json_value())));
        match row.map_err(|error| anyhow!("{location}: cannot decode the row ({error}); {remedy}"))? {
            Some(row) => visit(location, row)?,
            None => break,
        }
    }
    Ok(())
}

/// Turns a panic into an error, without printing it: the library's row reader asserts on corrupt files.
fn catch_panic<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    thread_local!(static IS_CATCHING: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_CATCHING.get() {
                previous_hook(info);
            }
        }));
    });
    IS_CATCHING.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(read));
    IS_CATCHING.set(false);
    result.unwrap_or_else(|_| Err(anyhow!("invalid structure")))
}
