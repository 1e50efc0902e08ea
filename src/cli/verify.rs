//! `retort verify`: every kernel against its CPU reference.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;

use super::arguments::{ComputeArguments, DTypeName};
use crate::backend::{DType, DeviceChoice, DeviceSettings, open_device};
use crate::formats::atomic::write_file;
use crate::verify::{CaseReport, Purpose, create_cases};

#[derive(Args)]
pub struct VerifyArguments {
    /// Runs only the cases whose name contains this text
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Writes every output's error and limit to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Runs the bfloat16 cases that need 10 GB of GPU memory, instead of the others
    #[arg(long)]
    large: bool,
    #[command(flatten)]
    compute: ComputeArguments,
}

impl VerifyArguments {
    pub fn run(self) -> Result<()> {
        self.compute.initialize_threads()?;
        let filter = self.filter.as_deref().unwrap_or_default();
        let cases = create_cases(if self.large { Purpose::LargeCheck } else { Purpose::Check }, filter);
        ensure!(!cases.is_empty(), "no case matches --filter {filter}");
        ensure!(self.compute.device != "cpu", "verify compares a GPU with the CPU, so --device cannot be cpu");
        let index = self.compute.device.strip_prefix("cuda:").map_or(Ok(0), str::parse)?;
        let open_gpu = |dtype| {
            // Poisoning a large case's tensors would take as much host memory again.
            let settings = DeviceSettings {
                choice: DeviceChoice::Cuda(index),
                dtype,
                uses_graphs: !self.compute.no_graphs,
                is_checked: !self.large,
            };
            open_device(settings).map(|(device, _)| device).context("verify needs a GPU to compare with the CPU")
        };
        let info = open_gpu(None)?.backend().get_info().clone();
        let dtypes: &[DType] = match self.compute.dtype {
            Some(DTypeName::Float32) => &[DType::F32],
            Some(_) => &[DType::Bf16],
            None if self.large => &[DType::Bf16],
            None if info.supports_bf16 => &[DType::F32, DType::Bf16],
            None => &[DType::F32],
        };

        let mut reports = Vec::new();
        for &dtype in dtypes {
            let device = open_gpu(Some(dtype))?;
            for case in &cases {
                print_report(reports.push_mut(case.verify(&device, self.compute.seed)?));
            }
        }
        let failure_count = reports.iter().filter(|report| !report.passed).count();
        if let Some(path) = &self.json {
            let document = json!({"device": info.name, "passed": failure_count == 0, "cases": reports});
            write_file(path, format!("{document:#}\n"))?;
        }
        ensure!(failure_count == 0, "{failure_count} of {} cases failed on {}", reports.len(), info.name);
        println!("{} cases passed on {}", reports.len(), info.name);
        Ok(())
    }
}

fn print_report(report: &CaseReport) {
    println!("{:<6} {:<8} {}", if report.passed { "ok" } else { "FAILED" }, report.dtype, report.name);
    for output in report.outputs.iter().filter(|output| !output.passed) {
        println!("    {output}");
    }
    if let Some(error) = &report.error {
        println!("    {error}");
    }
}
