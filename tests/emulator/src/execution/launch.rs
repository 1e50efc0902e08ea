//! Checks a launch against the device's limits, and runs its blocks in shuffled order.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{ptr, thread};

use super::block::Block;
use super::dependency::{AddressSet, DependencyLog};
use super::registers::Aligned;
use super::shared::SharedMemory;
use crate::device::{DEVICE, MAX_BLOCK_SHAPE, MAX_GRID_SHAPE, MAX_THREADS_PER_BLOCK};
use crate::error::{Result, ensure};
use crate::memory::Memory;
use crate::ptx::Kernel;
use crate::report::KernelCounters;

/// A launch uses more host threads once it has executed this many warp instructions.
const PARALLEL_INSTRUCTION_COUNT: u64 = 50_000;
const MAX_HOST_THREAD_COUNT: usize = 8;

pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub grid_shape: [u32; 3],
    pub block_shape: [u32; 3],
    pub dynamic_shared_bytes: u32,
    pub parameters: Vec<u8>,
    /// Launched with programmatic stream serialization, so it may start before its predecessor ends.
    pub is_dependent: bool,
}

/// A Fisher-Yates shuffle, driven by a linear congruential generator.
pub fn shuffle<T>(values: &mut [T], seed: u64) {
    let mut state = seed;
    for index in (1..values.len()).rev() {
        state = (state ^ 0x9E37_79B9_7F4A_7C15).wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        values.swap(index, (state >> 33) as usize % (index + 1));
    }
}

impl Launch {
    pub fn check_limits(&self, max_dynamic_shared_bytes: u32) -> Result {
        let limits = [("grid", self.grid_shape, MAX_GRID_SHAPE), ("block", self.block_shape, MAX_BLOCK_SHAPE)];
        for (name, shape, limit) in limits {
            let is_valid = (0..3).all(|axis| (1..=limit[axis]).contains(&shape[axis]));
            ensure!(is_valid, InvalidValue, "the {name} shape {shape:?} is empty or exceeds the limit of {limit:?}");
        }
        let thread_count: u32 = self.block_shape.iter().product();
        let limit = self.kernel.max_thread_count.unwrap_or(MAX_THREADS_PER_BLOCK).min(MAX_THREADS_PER_BLOCK);
        ensure!(thread_count <= limit, InvalidValue, "{thread_count} threads per block exceed the limit of {limit}");
        ensure!(
            self.dynamic_shared_bytes <= max_dynamic_shared_bytes,
            InvalidValue,
            "{} bytes of dynamic shared memory exceed the limit of {max_dynamic_shared_bytes}, \
             which CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES sets",
            self.dynamic_shared_bytes
        );
        ensure!(!self.is_dependent || DEVICE.architecture >= 90, NotSupported, "dependent launch needs sm_90");
        Ok(())
    }

    /// Runs the kernel while `unfinished_writes` may still be in progress. If it `has_dependent`, also returns the
    /// writes that may be in progress when that dependent starts.
    pub fn run(
        &self,
        memory: &Memory,
        unfinished_writes: AddressSet,
        has_dependent: bool,
    ) -> Result<(KernelCounters, AddressSet)> {
        let block_count: u64 = self.grid_shape.iter().map(|&size| u64::from(size)).product();
        let mut order: Vec<u64> = (0..block_count).collect();
        shuffle(&mut order, block_count);
        let next_position = AtomicUsize::new(0);

        // Runs blocks until none is left or `instruction_budget` is reached.
        let run_blocks = |instruction_budget: u64| {
            let mut block = Block {
                launch: self,
                memory,
                unfinished_writes: &unfinished_writes,
                index: [0; 3],
                shared_memory: SharedMemory::new(
                    (self.kernel.static_shared_bytes + self.dynamic_shared_bytes) as usize,
                ),
                counters: KernelCounters::default(),
                instruction_limit: 0,
                dependency_log: DependencyLog::new(has_dependent),
                pointers: Aligned([ptr::null_mut(); _]),
            };
            let mut warps = block.create_warps();
            while block.counters.instruction_count < instruction_budget
                && let Some(&index) = order.get(next_position.fetch_add(1, Ordering::Relaxed))
            {
                block.run(index, &mut warps).inspect_err(|_| next_position.store(order.len(), Ordering::Relaxed))?;
            }
            Result::Ok((block.counters, block.dependency_log))
        };

        let mut results = vec![run_blocks(PARALLEL_INSTRUCTION_COUNT)];
        let remaining_count = order.len().saturating_sub(next_position.load(Ordering::Relaxed));
        if remaining_count > 0 {
            let core_count = thread::available_parallelism().map_or(1, usize::from);
            let thread_count = core_count.min(MAX_HOST_THREAD_COUNT).min(remaining_count);
            thread::scope(|scope| {
                let threads: Vec<_> = (1..thread_count).map(|_| scope.spawn(|| run_blocks(u64::MAX))).collect();
                results.push(run_blocks(u64::MAX));
                results
                    .extend(threads.into_iter().map(|thread| thread.join().expect("an interpreter thread panicked")));
            });
        }

        let (mut counters, mut log) = (KernelCounters::default(), DependencyLog::new(has_dependent));
        for result in results {
            let (thread_counters, thread_log) = result?;
            counters += thread_counters;
            log.merge(thread_log);
        }
        Ok((counters, log.into_unfinished_writes(unfinished_writes)))
    }
}
