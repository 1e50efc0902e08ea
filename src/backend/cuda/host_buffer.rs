//! Pinned host memory that is copied to the device on a second stream, beside the kernels.

use std::rc::Rc;

use anyhow::{Context as _, Result};
use cudarc::driver::{result, sys};

use super::context::Context;
use super::transfer::PinnedBuffer;
use crate::backend::{HostBuffer, Tensor};

pub struct CudaHostBuffer {
    buffer: PinnedBuffer,
    byte_count: usize,
    context: Rc<Context>,
}

impl CudaHostBuffer {
    pub fn new(context: Rc<Context>, bytes: &[u8]) -> Result<Self> {
        let byte_count = bytes.len();
        let mut buffer = PinnedBuffer::allocate(byte_count)
            .with_context(|| format!("cannot pin another {} MiB of host memory", byte_count.div_ceil(1 << 20)))?;
        buffer.wait_for_bytes(byte_count)?.copy_from_slice(bytes);
        Ok(Self { buffer, byte_count, context })
    }

    /// Makes `stream` wait for the latest record of the buffer's event.
    fn wait_for_event(&self, stream: sys::CUstream) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the stream and the event are live. A later record does not affect this wait.
        Ok(unsafe { result::stream::wait_event(stream, self.buffer.event, flags) }?)
    }
}

impl HostBuffer for CudaHostBuffer {
    fn start_copy(&self, target: &Tensor) -> Result<()> {
        assert_eq!(target.byte_count(), self.byte_count, "the host buffer does not have the size of {target:?}");
        let Context { stream, copy_stream, .. } = *self.context;
        let PinnedBuffer { pointer, event, .. } = self.buffer;
        // SAFETY: both sides have `byte_count` bytes, and the buffer is not released before its event.
        unsafe {
            result::event::record(event, stream)?;
            self.wait_for_event(copy_stream)?;
            sys::cuMemcpyHtoDAsync_v2(target.address(), pointer.cast(), self.byte_count, copy_stream).result()?;
            Ok(result::event::record(event, copy_stream)?)
        }
    }

    fn finish_copy(&self) -> Result<()> {
        self.wait_for_event(self.context.stream)
    }
}
