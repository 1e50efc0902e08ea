//! `retort bench`: timings of training steps and of kernels.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::PossibleValuesParser;
use serde_json::{Value, json};

use super::arguments::{ComputeArguments, parse_assignment, parse_count, parse_positive};
use crate::bench::kernels::{KernelReport, measure_kernels};
use crate::bench::measurement::{OperationReport, RunSettings};
use crate::bench::opd::OpdReport;
use crate::bench::rlcd::RlcdReport;
use crate::bench::supervised::SupervisedReport;
use crate::bench::workloads::{
    BatchSizes, OPD_WORKLOAD_NAMES, OpdWorkload, RLCD_WORKLOAD_NAMES, RlcdWorkload, SupervisedWorkload,
};
use crate::bench::{is_emulated, opd, rlcd, supervised};
use crate::formats::atomic::write_file;
use crate::jobs::opd::memory::TeacherOffload;

#[derive(Args)]
pub struct BenchArguments {
    /// What to time, on random weights
    #[arg(value_name = "WORKLOAD", default_value = "opd", value_parser = create_workload_parser())]
    workloads: Vec<String>,
    /// Writes the results to this file, after each workload
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Timed steps [default: 10 on a GPU, else 3]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    steps: Option<usize>,
    /// Steps before the timed ones [default: 2 on a GPU, else 1]
    #[arg(long, value_name = "N")]
    warmup_steps: Option<u16>,
    /// Adds one step that reports the time of each kind of operation
    #[arg(long)]
    profile: bool,
    /// Times only the kernel cases whose name contains this text
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Prints each opd workload's memory plan for this many free gigabytes, and runs nothing
    #[arg(long, value_name = "GB", value_parser = parse_positive, conflicts_with = "json")]
    plan: Option<f64>,
    /// Overrides a tile size or another choice of the CUDA backend; the report's `tuning` lists them
    #[arg(long, value_name = "KEY=JSON", value_parser = parse_assignment)]
    tune: Vec<(String, Value)>,
    /// As in retort opd
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    teacher_offload: TeacherOffload,
    #[command(flatten)]
    sizes: SizeOverrides,
    #[command(flatten)]
    compute: ComputeArguments,
}

#[derive(Args)]
#[command(next_help_heading = "Sizes that replace the workload's")]
struct SizeOverrides {
    /// Layers of each model
    #[arg(long, value_name = "N", value_parser = parse_count)]
    layers: Option<usize>,
    /// The hidden size of each model: a multiple of 64
    #[arg(long, value_name = "N", value_parser = parse_hidden_size)]
    hidden_size: Option<usize>,
    /// The vocabulary size of each model
    #[arg(long, value_name = "N", value_parser = parse_count)]
    vocab_size: Option<usize>,
    /// Sequences in a step; for dpo, pairs; for rlcd, records of three questions
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    batch_size: Option<u16>,
    /// Tokens in each prompt, or in each window of pretrain and the zoo
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    prompt_length: Option<u16>,
    /// Tokens in the longest completion
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    completion_length: Option<u16>,
}

fn create_workload_parser() -> PossibleValuesParser {
    let names = OPD_WORKLOAD_NAMES.into_iter().chain(RLCD_WORKLOAD_NAMES).chain(["kernels"]).map(str::to_owned);
    PossibleValuesParser::new(names.chain(SupervisedWorkload::list_names()))
}

fn parse_hidden_size(text: &str) -> Result<usize, String> {
    let size = text.parse::<u16>().ok().map(usize::from).filter(|&size| size > 0 && size % 64 == 0);
    size.ok_or_else(|| "expected a multiple of 64, up to 65472".to_owned())
}

impl SizeOverrides {
    fn find_rlcd_workload(&self, name: &str) -> Option<RlcdWorkload> {
        let mut workload = RlcdWorkload::find(name, self.layers, self.vocab_size, self.batch_size.map(usize::from))?;
        self.hidden_size.inspect(|&size| workload.set_hidden_size(size));
        Some(workload)
    }

    fn list_config_sizes(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let sizes =
            [("num_hidden_layers", self.layers), ("hidden_size", self.hidden_size), ("vocab_size", self.vocab_size)];
        sizes.into_iter().filter_map(|(key, size)| Some((key, size?)))
    }

    fn find_supervised_workload(&self, name: &str) -> Option<SupervisedWorkload> {
        let [batch_size, prompt_length, completion_length] =
            [self.batch_size, self.prompt_length, self.completion_length].map(|size| size.map(usize::from));
        let mut workload = SupervisedWorkload::find(name, BatchSizes { batch_size, prompt_length, completion_length })?;
        workload.model.extend(self.list_config_sizes().map(|(key, size)| (key.to_owned(), size.into())));
        Some(workload)
    }

    fn apply(&self, workload: &mut OpdWorkload) {
        self.list_config_sizes().for_each(|(key, size)| workload.set_size(key, size));
        workload.prompt_length = self.prompt_length.map_or(workload.prompt_length, usize::from);
        workload.set_rollout_sizes(
            self.batch_size.map_or(workload.batch_size, usize::from),
            self.completion_length.map_or(workload.completion_length, usize::from),
        );
    }
}

impl BenchArguments {
    fn find_opd_workload(&self, name: &str) -> Option<OpdWorkload> {
        let mut workload = OpdWorkload { teacher_offload: self.teacher_offload, ..OpdWorkload::find(name)? };
        self.sizes.apply(&mut workload);
        Some(workload)
    }

    pub fn run(mut self) -> Result<()> {
        self.compute.tuning = serde_json::from_value(self.tune.drain(..).collect()).context("--tune")?;
        let device = &self.compute.open_device()?;
        let (info, dtype, is_emulated) = (device.backend().get_info(), device.dtype().get_name(), is_emulated(device));
        let thread_count = rayon::current_num_threads();
        let remark = match (is_emulated, info.is_gpu) {
            (true, _) => ": not a GPU timing".to_owned(),
            (false, true) => String::new(),
            (false, false) => format!(", {thread_count} threads"),
        };
        println!("{} in {dtype}{remark}", info.name);
        let is_gpu_timing = info.is_gpu && !is_emulated;
        let settings = RunSettings {
            warmup_step_count: self.warmup_steps.map_or(if is_gpu_timing { 2 } else { 1 }, usize::from),
            step_count: self.steps.unwrap_or(if is_gpu_timing { 10 } else { 3 }),
            is_profiled: self.profile,
            seed: self.compute.seed,
        };
        let (mut workloads, mut kernels) = (Vec::new(), Vec::new());
        for name in &self.workloads {
            if let Some(gigabytes) = self.plan {
                let workload = self.find_opd_workload(name).with_context(|| format!("{name} has no --plan"))?;
                let (planner, byte_count) = (opd::create_planner(&workload)?, (gigabytes * 1e9) as usize);
                println!("{name}: {}", planner.create_plan(device, workload.teacher_offload, Some(byte_count))?);
            } else if let Some(workload) = self.find_opd_workload(name) {
                let report =
                    opd::measure_workload(device, &workload, settings).with_context(|| format!("{name} failed"))?;
                print_opd_report(&report);
                workloads.push(json!(report));
            } else if let Some(workload) = self.sizes.find_rlcd_workload(name) {
                let report =
                    rlcd::measure_workload(device, &workload, settings).with_context(|| format!("{name} failed"))?;
                print_rlcd_report(&report);
                workloads.push(json!(report));
            } else if let Some(workload) = self.sizes.find_supervised_workload(name) {
                let report = supervised::measure_workload(device, &workload, settings);
                let report = report.with_context(|| format!("{name} failed"))?;
                print_supervised_report(&report);
                workloads.push(json!(report));
            } else {
                kernels =
                    measure_kernels(device, self.filter.as_deref().unwrap_or_default(), settings.seed, print_kernel)?;
            }
            if let Some(path) = &self.json {
                let document = json!({
                    "device": info.identifier,
                    "device_name": info.name,
                    "is_emulated": is_emulated,
                    "dtype": dtype,
                    "thread_count": thread_count,
                    "tuning": self.compute.tuning,
                    "workloads": workloads,
                    "kernels": kernels,
                });
                write_file(path, format!("{document:#}\n"))?;
            }
        }
        Ok(())
    }
}

fn format_bandwidth(gigabytes_per_second: f64, share: Option<f64>) -> String {
    format!(
        "{gigabytes_per_second:.1} GB/s{}",
        share.map_or_default(|share| format!(" ({:.0}% of peak)", 100.0 * share))
    )
}

/// Each step has its loss, its gradient norm and its seconds.
fn print_steps(steps: impl Iterator<Item = [f64; 3]>, warmup_step_count: usize, median_seconds: f64, token_rate: f64) {
    for (index, [loss, gradient_norm, seconds]) in steps.enumerate() {
        let remark = if index < warmup_step_count { " (warm-up)" } else { "" };
        println!("  step {}: loss {loss}, gradient norm {gradient_norm}, {:.2} ms{remark}", index + 1, 1e3 * seconds);
    }
    println!("  median step  {:10.2} ms, {token_rate:.0} tokens/s", 1e3 * median_seconds);
}

fn print_rlcd_report(report: &RlcdReport) {
    let workload = &report.workload;
    println!("\n{}: {} items, {} tokens", workload.name, workload.items.len(), workload.count_tokens());
    let steps = report.steps.iter().map(|step| [step.loss, step.gradient_norm, step.seconds]);
    print_steps(steps, report.warmup_step_count, report.step_seconds, report.tokens_per_second);
    println!("  gradient     {:10.2} ms", 1e3 * report.gradient_seconds);
    println!("  optimizer    {:10.2} ms", 1e3 * report.optimizer_seconds);
    let share = report.gemm_rate_share.map_or_default(|share| format!(" ({:.0}% of a large product's)", 100.0 * share));
    println!("  linear layers{:10.3} TFLOP/s over the whole step{share}", report.teraflops_per_second);
    print_resources(report.peak_bytes, &report.profile);
}

fn print_supervised_report(report: &SupervisedReport) {
    let SupervisedWorkload { name, items, .. } = &report.workload;
    println!("\n{name}: {} sequences, {} tokens", items.len(), items.iter().map(|item| item.length).sum::<usize>());
    let steps = report.steps.iter().map(|step| [step.loss, step.gradient_norm, step.seconds]);
    print_steps(steps, report.warmup_step_count, report.step_seconds, report.tokens_per_second);
    println!("  linear layers{:10.3} TFLOP/s over the whole step", report.teraflops_per_second);
    print_resources(report.peak_bytes, &report.profile);
}

fn print_opd_report(report: &OpdReport) {
    let OpdWorkload { name, batch_size, prompt_length, completion_length, .. } = &report.workload;
    println!("\n{name}: batch {batch_size}, {prompt_length} + {completion_length} tokens; {}", report.plan);
    let steps = report.steps.iter().map(|step| [step.loss, step.gradient_norm, step.seconds]);
    print_steps(steps, report.warmup_step_count, report.step_seconds, report.tokens_per_second);
    println!("  rollout      {:10.2} ms", 1e3 * report.rollout_seconds);
    println!("  training     {:10.2} ms", 1e3 * report.training_seconds);
    let bandwidth = format_bandwidth(report.decode_bytes_per_second / 1e9, report.decode_bandwidth_share);
    println!("  decode       {:10.2} us a token, {bandwidth}", report.decode_microseconds_per_token);
    print_resources(report.peak_bytes, &report.profile);
}

fn print_resources(peak_bytes: Option<usize>, profile: &[OperationReport]) {
    if let Some(byte_count) = peak_bytes {
        println!("  peak memory  {:10.2} GB", byte_count as f64 / 1e9);
    }
    for OperationReport { operation, call_count, seconds } in profile {
        println!("    {operation:<26}{:10.3} ms in {call_count} calls", 1e3 * seconds);
    }
}

fn print_kernel(report: &KernelReport) {
    let bandwidth = report.gigabytes_per_second.map(|rate| format_bandwidth(rate, report.bandwidth_share));
    let rate = bandwidth.or(report.teraflops_per_second.map(|rate| format!("{rate:.3} TFLOP/s"))).unwrap_or_default();
    println!("{:<48} {:<26} {:10.1} us  {rate}", report.case, report.operation, report.microseconds);
}
