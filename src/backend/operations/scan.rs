//! What the operations that carry a state along each sequence have in common.
//!
//! - Inputs, outputs and their gradients are operands with a row per token, and may be column slices of wider tensors.
//!   Those that are written may be slices of one tensor, but not of one that the operation reads. Their gradients are
//!   overwritten.
//! - Parameters are contiguous operands, in any shape that has the stated elements in the stated order.
//! - `state` is a contiguous float32 tensor with a row of `ScanSizes::get_state_size` elements for each sequence. It is
//!   read as the initial state and overwritten with the final one, so that a sequence can continue in a later call.
//!   Zeros are the state at the start of a sequence, which is also what `None` means. A backward pass takes none.
//! - `scratch` comes from `Device::allocate_scan_scratch`.

use anyhow::Result;

use super::{MatrixScanLayout, RecurrenceLayout, Sequences};
use crate::backend::DType::F32;
use crate::backend::{DType, Device, Tensor};

/// An operation and its sizes. `Backend::check_scan_sizes` says whether a device can run it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScanSizes {
    Convolution { channel_count: usize, kernel_size: usize },
    TokenShift { channel_count: usize, mix_count: usize },
    Selective { channel_count: usize, state_size: usize },
    Channel { channel_count: usize },
    Matrix(MatrixScanLayout),
    Recurrence(RecurrenceLayout),
}

impl ScanSizes {
    /// Returns the rows and columns of one sequence's state. Its columns are those of a row of values.
    pub const fn get_state_shape(self) -> (usize, usize) {
        match self {
            Self::Convolution { channel_count, kernel_size } => (kernel_size, channel_count),
            Self::TokenShift { channel_count, .. } => (1, channel_count),
            Self::Selective { channel_count, state_size } => (state_size, channel_count),
            Self::Channel { channel_count } => (3, channel_count),
            Self::Matrix(layout) => (layout.key_dim, layout.value_size()),
            Self::Recurrence(layout) => (1 + layout.kind.cell_size(), layout.hidden_size()),
        }
    }

    /// Returns the elements of one sequence's state.
    pub const fn get_state_size(self) -> usize {
        let (row_count, column_count) = self.get_state_shape();
        row_count * column_count
    }

    #[track_caller]
    pub(super) fn check_state(self, state: Option<&Tensor>, sequences: &Sequences) {
        if let Some(state) = state {
            state.check(F32, sequences.sequence_count(), self.get_state_size());
        }
    }
}

impl Device {
    /// Returns the `scratch` of the backward pass of the operation that has these `sizes`.
    pub fn allocate_scan_scratch(&self, sizes: ScanSizes, sequences: &Sequences) -> Result<Tensor> {
        self.allocate_scratch(F32, 1, self.backend().count_scan_scratch(sizes, sequences).max(1))
    }
}

#[track_caller]
pub(super) fn check_parameter(parameter: &Tensor, dtype: DType, element_count: usize) {
    parameter.reshape(1, element_count).check(dtype, 1, element_count);
}

#[track_caller]
pub(super) fn check_backward_pass(scratch: &Tensor, state: Option<&Tensor>) {
    scratch.check(F32, 1, scratch.column_count());
    assert!(state.is_none(), "a backward pass takes no state");
}
