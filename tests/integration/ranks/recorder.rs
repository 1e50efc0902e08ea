//! The collective of a single rank, which records what each sum would have read.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;
use retort::backend::{Backend, Collective, Device, ErrorProbe, Tensor};
use retort::model::parameters::TrainableParameters;

#[derive(Clone)]
pub struct SumRecorder {
    backend: Rc<dyn Backend>,
    buckets: Rc<RefCell<Vec<Vec<u8>>>>,
}

impl SumRecorder {
    pub fn new(backend: Rc<dyn Backend>) -> Self {
        Self { backend, buckets: Rc::default() }
    }

    /// After a step's passes, asserts that sums have started, and that none has read a gradient that was not final.
    pub fn assert_sums_overlap(&self, device: &Device, parameters: &TrainableParameters) -> Result<()> {
        assert!(!self.buckets.borrow().is_empty(), "no sum started during the backward pass");
        parameters.sum_gradient(device)?;
        let summed_bytes = Vec::from_iter(self.buckets.take().into_iter().rev().flatten());
        assert!(summed_bytes == device.download::<u8>(&parameters.gradient)?, "a sum read another gradient");
        Ok(())
    }
}

impl Collective for SumRecorder {
    fn start_sum(&self, values: &Tensor) -> Result<()> {
        self.backend.download(self.buckets.borrow_mut().push_mut(vec![0; values.byte_count()]), values)
    }

    fn finish_sums(&self) -> Result<()> {
        Ok(())
    }

    fn gather_bytes(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        Ok(bytes.to_vec())
    }

    fn create_error_probe(&self) -> ErrorProbe {
        Box::new(|| Ok(()))
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
