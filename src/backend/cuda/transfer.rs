//! Copies between host and device, staged through pinned buffers so that they do not wait for the stream.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use anyhow::Result;
use cudarc::driver::{result, sys};

use super::context::Context;

const BUFFER_BYTE_COUNT: usize = 1 << 20;
/// The host can be this many copies ahead of the device.
const INITIAL_BUFFER_COUNT: usize = 32;

/// Its owner must hold the context.
pub struct PinnedBuffer {
    pub pointer: *mut u8,
    capacity: usize,
    /// Recorded after the latest copy that uses the buffer.
    pub event: sys::CUevent,
}

impl PinnedBuffer {
    pub fn allocate(capacity: usize) -> Result<Self> {
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        // SAFETY: the memory is initialized before a slice is made. Flags 0: write-combined memory is slow to read.
        unsafe {
            let pointer: *mut u8 = result::malloc_host(capacity, 0)?.cast();
            pointer.write_bytes(0, capacity);
            Ok(Self { pointer, capacity, event })
        }
    }

    /// Waits for the latest copy, and returns the first `byte_count` bytes.
    pub fn wait_for_bytes(&mut self, byte_count: usize) -> Result<&mut [u8]> {
        assert!(byte_count <= self.capacity);
        // SAFETY: after the event, the device no longer uses the buffer.
        unsafe {
            result::event::synchronize(self.event)?;
            Ok(std::slice::from_raw_parts_mut(self.pointer, byte_count))
        }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        let _ = self.wait_for_bytes(0);
        // SAFETY: the latest copy has ended, and the buffer is not used again. Errors have no receiver here.
        unsafe {
            let _ = result::free_host(self.pointer.cast());
            let _ = result::event::destroy(self.event);
        }
    }
}

pub struct Transfers {
    /// The least recently used is first.
    buffers: RefCell<VecDeque<PinnedBuffer>>,
    context: Rc<Context>,
}

/// A queued copy to the host. It returns its buffers when it is dropped.
pub struct PendingDownload {
    buffers: Vec<PinnedBuffer>,
    transfers: Rc<Transfers>,
}

impl Transfers {
    pub fn new(context: Rc<Context>) -> Result<Rc<Self>> {
        let buffers =
            (0..INITIAL_BUFFER_COUNT).map(|_| PinnedBuffer::allocate(BUFFER_BYTE_COUNT)).collect::<Result<_>>()?;
        Ok(Rc::new(Self { buffers: RefCell::new(buffers), context }))
    }

    fn take_buffer(&self) -> Result<PinnedBuffer> {
        self.buffers.borrow_mut().pop_front().map_or_else(|| PinnedBuffer::allocate(BUFFER_BYTE_COUNT), Ok)
    }

    /// `address` must be the start of a tensor of at least `bytes.len()` bytes.
    pub fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        for (chunk, address) in bytes.chunks(BUFFER_BYTE_COUNT).zip((address..).step_by(BUFFER_BYTE_COUNT)) {
            let mut buffer = self.take_buffer()?;
            let staged = buffer.wait_for_bytes(chunk.len())?;
            staged.copy_from_slice(chunk);
            // SAFETY: the target is within the tensor, and the buffer is not touched again before its event.
            unsafe {
                result::memcpy_htod_async(address, staged, self.context.stream)?;
                result::event::record(buffer.event, self.context.stream)?;
            }
            self.buffers.borrow_mut().push_back(buffer);
        }
        Ok(())
    }

    /// `address` must be the start of a tensor of at least `byte_count` bytes.
    pub fn start_download(self: &Rc<Self>, address: u64, byte_count: usize) -> Result<PendingDownload> {
        let mut download = PendingDownload { buffers: Vec::new(), transfers: self.clone() };
        for offset in (0..byte_count).step_by(BUFFER_BYTE_COUNT) {
            let (buffer, stream) = (self.take_buffer()?, self.context.stream);
            let (source, length) = (address + offset as u64, BUFFER_BYTE_COUNT.min(byte_count - offset));
            // SAFETY: the source is within the tensor; the stream orders this copy after the buffer's previous one.
            unsafe {
                sys::cuMemcpyDtoHAsync_v2(buffer.pointer.cast(), source, length, stream).result()?;
                result::event::record(buffer.event, stream)?;
            }
            download.buffers.push(buffer);
        }
        Ok(download)
    }

    /// As `start_download` and `finish`, in bounded pinned memory.
    pub fn download(self: &Rc<Self>, bytes: &mut [u8], address: u64) -> Result<()> {
        let step = BUFFER_BYTE_COUNT * INITIAL_BUFFER_COUNT / 2;
        let mut chunks = bytes.chunks_mut(step).zip((address..).step_by(step));
        chunks.try_for_each(|(chunk, address)| self.start_download(address, chunk.len())?.finish(chunk))
    }
}

impl PendingDownload {
    /// Waits for the copy. `bytes` has the length that it was started with.
    pub fn finish(mut self, bytes: &mut [u8]) -> Result<()> {
        for (chunk, buffer) in bytes.chunks_mut(BUFFER_BYTE_COUNT).zip(&mut self.buffers) {
            chunk.copy_from_slice(buffer.wait_for_bytes(chunk.len())?);
        }
        Ok(())
    }
}

impl Drop for PendingDownload {
    fn drop(&mut self) {
        self.transfers.buffers.borrow_mut().extend(self.buffers.drain(..));
    }
}
