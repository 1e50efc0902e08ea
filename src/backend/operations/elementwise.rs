//! The elementwise operations that the rarer optimizers and algorithms are composed of.

use anyhow::Result;

use crate::backend::DType::{F32, U32};
use crate::backend::{Device, Tensor};
use crate::random::RandomKey;

#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct MapCoefficients {
    /// At 0, the output's old values are ignored.
    pub output_weight: f32,
    pub scale: f32,
    pub offset: f32,
    pub min: f32,
    pub max: f32,
    /// Unless it is 1, the base may not be negative.
    pub exponent: f32,
}

/// `output = output_weight * output + clamp(scale * product of factors + offset, min, max)^exponent`.
///
/// Each tensor is float32 or bfloat16, and may be strided. A factor with one row or one column is repeated along that
/// axis. It is either `output` itself or apart from it.
#[must_use]
#[derive(Clone, Copy)]
pub struct MapElements<'a> {
    pub output: &'a Tensor,
    pub factors: [Option<&'a Tensor>; 2],
    pub coefficients: MapCoefficients,
}

impl<'a> MapElements<'a> {
    /// `output = scale * product of factors`, of which there are at most two.
    pub fn new(output: &'a Tensor, scale: f64, factors: &[&'a Tensor]) -> Self {
        assert!(factors.len() <= 2, "{} factors exceed 2", factors.len());
        // Adding -0 changes no value, whereas adding 0 changes -0.
        let (scale, offset, min, max) = (scale as f32, -0.0, f32::NEG_INFINITY, f32::INFINITY);
        let coefficients = MapCoefficients { output_weight: 0.0, scale, offset, min, max, exponent: 1.0 };
        Self { output, factors: [0, 1].map(|index| factors.get(index).copied()), coefficients }
    }

    /// `output = beta * output + (1 - beta) * product of factors`.
    pub fn create_average(output: &'a Tensor, beta: f64, factors: &[&'a Tensor]) -> Self {
        Self::new(output, 1.0 - beta, factors).with_output_weight(beta)
    }

    pub fn with_offset(mut self, offset: f64) -> Self {
        self.coefficients.offset = offset as f32;
        self
    }

    pub fn with_bounds(mut self, min: f64, max: f64) -> Self {
        (self.coefficients.min, self.coefficients.max) = (min as f32, max as f32);
        self
    }

    pub fn with_min(self, min: f64) -> Self {
        self.with_bounds(min, f64::INFINITY)
    }

    pub fn with_exponent(mut self, exponent: f64) -> Self {
        self.coefficients.exponent = exponent as f32;
        self
    }

    pub fn with_output_weight(mut self, weight: f64) -> Self {
        self.coefficients.output_weight = weight as f32;
        self
    }

    pub fn run(self, device: &Device) -> Result<()> {
        device.map_elements(&self)
    }

    pub(in crate::backend) fn check(&self) {
        let (row_count, column_count) = (self.output.row_count(), self.output.column_count());
        for tensor in self.factors.into_iter().flatten().chain([self.output]) {
            let fits =
                [1, row_count].contains(&tensor.row_count()) && [1, column_count].contains(&tensor.column_count());
            assert!(fits && tensor.dtype() != U32, "{tensor:?} cannot be a factor of {:?}", self.output);
        }
    }
}

/// Elements of `AddNoise` that share a sample number.
pub const NOISE_SAMPLE_LENGTH: usize = 4096;

/// Adds Gaussian noise to a float32 row. Each `NOISE_SAMPLE_LENGTH` elements are one sample of `Objective`'s noise.
pub struct AddNoise<'a> {
    pub values: &'a Tensor,
    pub key: RandomKey,
    pub sigma: f32,
}

impl AddNoise<'_> {
    pub(in crate::backend) fn check(&self) {
        self.values.check(F32, 1, self.values.column_count());
    }
}
