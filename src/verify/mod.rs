//! The table of operations and shapes behind `retort verify`, `retort bench kernels` and the tests.
//!
//! A case is a function that builds seeded inputs through a `Harness`, runs operations and records named outputs.
//! To add a family, write a module with an `add_cases` function and list it in `create_cases`.

mod activation;
mod attention;
mod compare;
mod cross_entropy;
mod decision;
mod decode;
mod decode_steps;
mod divergence;
mod dropout;
mod elementwise;
mod harness;
mod heads;
mod matmul;
mod moe;
mod norm;
mod optimizer;
mod pointwise;
mod rope;
mod rows;
mod scans;
#[cfg(test)]
mod tests;

use std::rc::Rc;

use anyhow::{Context, Result};
use serde::Serialize;

pub use self::compare::{Comparison, Tolerance};
use self::compare::{Output, compare_outputs};
use self::harness::Mode;
pub use self::harness::{Cost, Harness, Timing};
use crate::backend::cpu::CpuBackend;
use crate::backend::{DType, Device};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Small enough for the emulator.
    Check,
    /// A check in bfloat16 that needs gigabytes, and so runs only on request.
    LargeCheck,
    /// Timed, not compared.
    Benchmark,
}

type CaseBody = Box<dyn Fn(&Harness) -> Result<()>>;

pub struct Case {
    /// `family/shape`.
    pub name: String,
    pub purpose: Purpose,
    body: CaseBody,
}

#[derive(Default)]
struct CaseTable(Vec<Case>);

impl CaseTable {
    fn add(&mut self, purpose: Purpose, name: impl Into<String>, body: impl Fn(&Harness) -> Result<()> + 'static) {
        self.0.push(Case { name: name.into(), purpose, body: Box::new(body) });
    }
}

/// Returns the cases of this purpose whose name contains `filter`.
pub fn create_cases(purpose: Purpose, filter: &str) -> Vec<Case> {
    let mut table = CaseTable::default();
    rows::add_cases(&mut table);
    matmul::add_cases(&mut table);
    norm::add_cases(&mut table);
    rope::add_cases(&mut table);
    activation::add_cases(&mut table);
    pointwise::add_cases(&mut table);
    attention::add_cases(&mut table);
    moe::add_cases(&mut table);
    scans::add_cases(&mut table);
    divergence::add_cases(&mut table);
    heads::add_cases(&mut table);
    cross_entropy::add_cases(&mut table);
    decision::add_cases(&mut table);
    elementwise::add_cases(&mut table);
    optimizer::add_cases(&mut table);
    decode_steps::add_cases(&mut table);
    decode::add_cases(&mut table);
    table.0.retain(|case| case.purpose == purpose && case.name.contains(filter));
    table.0
}

fn create_reference_device(dtype: DType) -> Device {
    Device::new(Rc::new(CpuBackend::new()), dtype, true)
}

#[derive(Debug, Serialize)]
pub struct CaseReport {
    pub name: String,
    pub dtype: &'static str,
    pub passed: bool,
    /// Why the case did not run to its end. The outputs recorded before that are still compared.
    pub error: Option<String>,
    pub outputs: Vec<Comparison>,
}

impl Case {
    pub fn get_family(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }

    /// Runs the case on `device` and on the CPU in the same dtype, and compares the outputs.
    pub fn verify(&self, device: &Device, seed: u64) -> Result<CaseReport> {
        let reference = create_reference_device(device.dtype());
        let (expected, result) = self.record_outputs(&reference, Mode::Reference, seed);
        result.with_context(|| format!("{} failed on the CPU", self.name))?;
        let (actual, result) = self.record_outputs(device, Mode::UnderTest, seed);
        let outputs: Vec<_> =
            actual.iter().zip(&expected).map(|(actual, expected)| compare_outputs(actual, expected)).collect();
        let is_complete = result.is_ok() && actual.len() == expected.len();
        Ok(CaseReport {
            name: self.name.clone(),
            dtype: device.dtype().get_name(),
            passed: is_complete && outputs.iter().all(|output| output.passed),
            error: result.err().map(|error| format!("{error:#}")),
            outputs,
        })
    }

    /// Times each operation that the case passes to `Harness::run`, for about `seconds` each.
    pub fn measure(&self, device: &Device, seed: u64, seconds: f64) -> Result<Vec<Timing>> {
        let harness = Harness::new(device, Mode::Timed { seconds }, seed);
        (self.body)(&harness).with_context(|| format!("{} failed", self.name))?;
        Ok(harness.timings.take())
    }

    fn record_outputs(&self, device: &Device, mode: Mode, seed: u64) -> (Vec<Output>, Result<()>) {
        let harness = Harness::new(device, mode, seed);
        let result = (self.body)(&harness);
        (harness.outputs.take(), result)
    }
}
