//! The counters behind `scripts/emulate --report`.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::atomic::Ordering;

use crate::memory::Memory;

#[derive(Clone, Copy, Default)]
pub struct KernelCounters {
    pub launch_count: u64,
    pub instruction_count: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub sector_count: u64,
    pub mma_count: u64,
}

impl AddAssign for KernelCounters {
    fn add_assign(&mut self, other: Self) {
        self.launch_count += other.launch_count;
        self.instruction_count += other.instruction_count;
        self.bytes_read += other.bytes_read;
        self.bytes_written += other.bytes_written;
        self.sector_count += other.sector_count;
        self.mma_count += other.mma_count;
    }
}

#[derive(Default)]
pub struct Report {
    pub graph_launch_count: u64,
    pub host_sync_count: u64,
    kernels: BTreeMap<String, KernelCounters>,
}

impl Report {
    pub fn add_launch(&mut self, name: &str, counters: KernelCounters) {
        *self.kernels.entry(name.to_owned()).or_default() += KernelCounters { launch_count: 1, ..counters };
    }

    /// Kernel names are PTX identifiers, so nothing needs escaping.
    pub fn format_json(&self, memory: &Memory) -> String {
        let allocations = memory.allocations.iter().map(|allocation| {
            let bytes_read = allocation.bytes_read.load(Ordering::Relaxed);
            format!("\n    {{\"byte_count\": {}, \"bytes_read\": {bytes_read}}}", allocation.byte_count)
        });
        let kernels = self.kernels.iter().map(|(name, counters)| {
            let KernelCounters { launch_count, instruction_count, bytes_read, bytes_written, sector_count, mma_count } =
                counters;
            format!(
                "\n    \"{name}\": {{\"launch_count\": {launch_count}, \"instruction_count\": {instruction_count}, \
                 \"bytes_read\": {bytes_read}, \"bytes_written\": {bytes_written}, \
                 \"sector_count\": {sector_count}, \"mma_count\": {mma_count}}}"
            )
        });
        let totals = [
            ("launch_count", self.kernels.values().map(|counters| counters.launch_count).sum()),
            ("graph_launch_count", self.graph_launch_count),
            ("host_sync_count", self.host_sync_count),
            ("mma_count", self.kernels.values().map(|counters| counters.mma_count).sum()),
            ("allocation_count", memory.allocations.len() as u64),
            ("peak_bytes", memory.peak_bytes),
        ];
        format!(
            "{{\n{}  \"allocations\": [{}\n  ],\n  \"kernels\": {{{}\n  }}\n}}\n",
            totals.map(|(name, value)| format!("  \"{name}\": {value},\n")).concat(),
            allocations.collect::<Vec<_>>().join(","),
            kernels.collect::<Vec<_>>().join(",")
        )
    }
}
