//! Device memory. Each allocation has its own window of the address space, which is never reused: a lookup is a shift,
//! and neither an overrun nor a use after free can reach another allocation.

use std::alloc::{self, Layout};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::device::DEVICE;
use crate::error::{Result, bail, ensure, error};

const WINDOW_BITS: u32 = 38;
/// An allocation starts in the middle of its window, so that a negative offset is attributed to it too.
const START_IN_WINDOW: u64 = 1 << (WINDOW_BITS - 1);
/// Repeated, this byte is NaN in every floating-point format and -1 as an integer.
pub const POISON: u8 = 0xFF;

/// Host memory that is filled with `POISON` at first.
pub struct Buffer {
    pub pointer: *mut u8,
    layout: Layout,
}

// SAFETY: the buffer owns its bytes. As on a GPU, avoiding data races between blocks is the kernel's responsibility.
unsafe impl Send for Buffer {}
unsafe impl Sync for Buffer {}

impl Buffer {
    pub fn new(byte_count: usize) -> Result<Self> {
        ensure!(byte_count > 0, InvalidValue, "cannot allocate 0 bytes");
        let layout = Layout::from_size_align(byte_count, 256).map_err(|cause| error!(OutOfMemory, "{cause}"))?;
        // SAFETY: the size is not zero.
        let pointer = unsafe { alloc::alloc(layout) };
        ensure!(!pointer.is_null(), OutOfMemory, "the host cannot allocate {byte_count} bytes");
        // SAFETY: the allocation has byte_count bytes.
        unsafe { pointer.write_bytes(POISON, byte_count) };
        Ok(Self { pointer, layout })
    }

    pub fn contains(&self, pointer: *const u8) -> bool {
        pointer.addr().wrapping_sub(self.pointer.addr()) < self.layout.size()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `new` allocated the pointer with this layout.
        unsafe { alloc::dealloc(self.pointer, self.layout) };
    }
}

pub struct Allocation {
    pub address: u64,
    pub byte_count: u64,
    pub bytes_read: AtomicU64,
    buffer: Option<Buffer>,
}

#[derive(Default)]
pub struct Memory {
    /// In allocation order, freed ones included.
    pub allocations: Vec<Allocation>,
    pub live_bytes: u64,
    pub peak_bytes: u64,
}

fn get_allocation_index(address: u64) -> usize {
    ((address >> WINDOW_BITS) as usize).wrapping_sub(1)
}

impl Memory {
    pub fn allocate(&mut self, byte_count: u64) -> Result<u64> {
        let free_bytes = DEVICE.memory_bytes - self.live_bytes;
        ensure!(byte_count <= free_bytes, OutOfMemory, "requested {byte_count} bytes, {free_bytes} are free");
        let buffer = Some(Buffer::new(byte_count as usize)?);
        let address = ((self.allocations.len() as u64 + 1) << WINDOW_BITS) + START_IN_WINDOW;
        self.allocations.push(Allocation { address, byte_count, bytes_read: AtomicU64::new(0), buffer });
        self.live_bytes += byte_count;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Result {
        match self.allocations.get_mut(get_allocation_index(address)) {
            Some(allocation) if allocation.address == address && allocation.buffer.is_some() => {
                allocation.buffer = None;
                self.live_bytes -= allocation.byte_count;
                Ok(())
            }
            _ => bail!(InvalidValue, "address {address:#x} is not the start of a live allocation"),
        }
    }

    /// The allocation that holds `byte_count` bytes at `address`, and the host pointer to them.
    #[inline]
    pub fn translate(&self, address: u64, byte_count: u64) -> Result<(&Allocation, *mut u8)> {
        let index = get_allocation_index(address);
        let Some(allocation) = self.allocations.get(index) else {
            bail!(IllegalAddress, "address {address:#x} is outside every allocation");
        };
        let Some(buffer) = &allocation.buffer else {
            bail!(IllegalAddress, "address {address:#x} is in allocation {index}, which was freed");
        };
        let offset = address.wrapping_sub(allocation.address);
        ensure!(
            offset.saturating_add(byte_count) <= allocation.byte_count,
            IllegalAddress,
            "{byte_count} bytes at offset {} are outside allocation {index} of {} bytes",
            offset as i64,
            allocation.byte_count
        );
        Ok((allocation, buffer.pointer.wrapping_add(offset as usize)))
    }
}

impl Allocation {
    pub fn count_read(&self, byte_count: u64) {
        self.bytes_read.fetch_add(byte_count, Ordering::Relaxed);
    }
}
