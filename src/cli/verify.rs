//! `retort verify`: every kernel against its CPU reference.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;

use super::arguments::ComputeArguments;
use super::arguments::DTypeName::{Bfloat16, Float32};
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
        let identifier = if self.compute.device == "auto" { "cuda" } else { &self.compute.device };
        ensure!(
            identifier.starts_with("cuda"),
            "verify compares a GPU with the CPU, so --device cannot be {identifier}"
        );
        let open_gpu = |dtype| {
            // Poisoning a large case's tensors would take as much host memory again.
            let (device, checked) = (identifier.to_owned(), !self.large);
            let arguments = ComputeArguments { device, dtype: Some(dtype), threads: None, checked, ..self.compute };
            arguments.open_device().context("verify needs a GPU to compare with the CPU")
        };
        let info = open_gpu(Float32)?.backend().get_info().clone();
        let dtypes = match self.compute.dtype {
            _ if self.large => vec![Bfloat16],
            Some(dtype) => vec![dtype],
            None if info.supports_bf16 => vec![Float32, Bfloat16],
            None => vec![Float32],
        };

        let mut reports = Vec::new();
        for dtype in dtypes {
            let device = open_gpu(dtype)?;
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
