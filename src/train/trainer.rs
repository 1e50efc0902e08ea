//! The loop: evaluation, a step, its log rows, a checkpoint.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

use super::algorithm::find_algorithm;
use super::artifact::{Manifest, StagingDirectory};
use super::batches::BatchPlan;
use super::card::write_model_card;
use super::checkpoint::{CheckpointWriter, format_checkpoint_name};
use super::logs::{LOG_NAMES, Logs, read_rows};
use super::optimizer::{Optimizer, WeightSelection};
use super::page::write_page;
use super::progress::Progress;
use super::push::Pusher;
use super::run_directory::{BEST_NAME, FINAL_NAME, LAST_NAME, PreparedRun};
use super::signals::{Interrupted, StopRequest};
use super::{Job, Metrics, RunRecord, TrainSettings, create_metrics, finish_step};
use crate::console::{print_line, print_warning};

/// The interval of checkpoints at `--save-every 0`.
const SAVE_INTERVAL: Duration = Duration::from_mins(10);

/// Trains from the run's checkpoint, or from step 0, and writes `final/`.
pub fn train(job: &mut dyn Job, optimizer: &Optimizer, settings: &TrainSettings, mut run: PreparedRun) -> Result<()> {
    let mut plan = BatchPlan::new(settings, job.get_record_count())?;
    let step = run.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.step);
    job.prepare_steps(&mut plan, step)?;
    for step in 1..=step {
        if job.has_loss(&plan.select_records(step)) {
            let (learning_rate, momentum) = compute_schedule(settings, step, plan.step_count());
            optimizer.advance_scalars(optimizer.get_update_count() + 1, learning_rate, momentum);
        }
    }
    if let Some(checkpoint) = &run.checkpoint {
        checkpoint.restore(optimizer)?;
        print_line(format_args!("resuming from {}", checkpoint.path.display()));
    }
    let pusher = settings.push.as_ref().map(Pusher::open).transpose()?;
    let stop_request = StopRequest::install_handlers()?;
    let logs = run.begin()?;
    job.save_caches();
    let run_path = run.path();
    print_line(format_args!("training for {} steps in {}", plan.step_count(), run_path.display()));
    let mut trainer = Trainer {
        checkpoints: CheckpointWriter::new(run_path, &run.record, job.get_model_files(), settings.max_checkpoints),
        progress: Progress::new(step, plan.step_count(), settings.log_every),
        step_start: Instant::now(),
        last_save: Instant::now(),
        job,
        optimizer,
        settings,
        run_path,
        record: &run.record,
        plan,
        logs,
        pusher,
        step,
    };
    trainer.run_steps(&stop_request).inspect(|()| write_page(run_path))
}

/// Returns the learning rate of `step`, and what replaces the optimizer's first beta or momentum.
fn compute_schedule(settings: &TrainSettings, step: usize, step_count: usize) -> (f64, Option<f64>) {
    let factor = settings.schedule.compute_factor(step, step_count, settings.warmup_steps);
    (settings.optimizer.learning_rate * factor, settings.schedule.compute_momentum(step, step_count))
}

/// Returns the rows of a run's `eval.jsonl`.
pub fn read_evaluations(run_path: &Path) -> Result<Vec<Metrics>> {
    let [_, name, _] = LOG_NAMES;
    read_rows(&run_path.join(name))
}

/// Writes a run that has only the evaluation of step 0.
pub fn record_evaluation(mut run: PreparedRun, metrics: Metrics) -> Result<()> {
    run.begin()?.evaluations.append(0, metrics).map(drop)
}

struct Trainer<'a> {
    job: &'a mut dyn Job,
    optimizer: &'a Optimizer<'a>,
    settings: &'a TrainSettings,
    run_path: &'a Path,
    record: &'a RunRecord,
    plan: BatchPlan,
    logs: Logs,
    checkpoints: CheckpointWriter<'a>,
    progress: Progress,
    pusher: Option<Pusher<'a>>,
    /// The number of completed steps.
    step: usize,
    /// The later of the last row and the end of the last evaluation, save or push.
    step_start: Instant,
    last_save: Instant,
}

impl Trainer<'_> {
    /// A step's checkpoint precedes its evaluation, so a signal is served promptly and a resume catches up.
    fn run_steps(&mut self, stop_request: &StopRequest) -> Result<()> {
        loop {
            let is_last_step = self.step == self.plan.step_count();
            let is_due = is_last_step || self.step.is_multiple_of(self.settings.eval_every);
            if is_due && self.logs.evaluations.get_last_step() != Some(self.step) {
                self.evaluate()?;
            }
            if is_last_step {
                break;
            }
            if self.pusher.as_mut().is_some_and(|pusher| pusher.push_if_due(self.run_path)) {
                self.step_start = Instant::now();
            }
            self.stop_if_requested(stop_request)?;
            self.take_step()?;
            self.checkpoints.poll()?;
            let is_save_due = match self.settings.save_every {
                0 => self.last_save.elapsed() >= SAVE_INTERVAL,
                interval => self.step.is_multiple_of(interval),
            };
            let is_evaluation_due = self.step.is_multiple_of(self.settings.eval_every);
            if is_save_due || (is_evaluation_due && self.job.needs_checkpoint_at_evaluation()) {
                self.start_checkpoint()?;
            }
            self.stop_if_requested(stop_request)?;
        }
        let best_path = self.run_path.join(BEST_NAME);
        if Manifest::read(&best_path).is_ok_and(|best| best.step == 0) {
            print_warning(format_args!(
                "{} has the weights before training: no later evaluation was better",
                best_path.display()
            ));
        }
        self.checkpoints.wait()?;
        self.logs.add_final_eval_loss()?;
        self.logs.sync()?;
        // Without this checkpoint, a failed save would lose every step since the previous one.
        let result =
            if self.settings.optimizer.algorithms.has_average() { self.save_model(LAST_NAME, None) } else { Ok(()) };
        result.and_then(|()| self.save_model(FINAL_NAME, None)).map_err(|error| match self.write_checkpoint() {
            Ok(path) => anyhow!("{error:#}\n{} has the last step, for --resume", path.display()),
            Err(_) => error,
        })
    }

    fn take_step(&mut self) -> Result<()> {
        let (optimizer, step, step_count) = (self.optimizer, self.step + 1, self.plan.step_count());
        let (learning_rate, momentum) = compute_schedule(self.settings, step, step_count);
        if let Some((start, end)) =
            find_algorithm!(self.settings.optimizer.algorithms, WeightDecaySchedule { start, end })
        {
            optimizer.set_weight_decay(start + (end - start) * (step - 1) as f64 / (step_count - 1).max(1) as f64);
        }
        let records = &self.plan.select_records(step);
        let (mut metrics, mut gradient_norm) = Default::default();
        if self.job.has_loss(records) {
            let pending = self.job.accumulate_gradient(records)?;
            optimizer.recompute_sharp_gradient(|| self.job.accumulate_gradient(records).map(drop))?;
            (metrics, gradient_norm) =
                finish_step(optimizer, pending, optimizer.get_update_count() + 1, learning_rate, momentum)?;
            if gradient_norm.is_finite() {
                optimizer.estimate_hessian(|| self.job.accumulate_sampled_gradient(records))?;
            }
        }
        if !gradient_norm.is_finite() {
            return self.stop_before_update(step, metrics.loss);
        }
        self.step = step;
        let step_seconds = std::mem::replace(&mut self.step_start, Instant::now()).elapsed().as_secs_f64();
        let mut row = create_metrics([
            ("loss", metrics.loss.into()),
            ("lr", learning_rate.into()),
            ("grad_norm", gradient_norm.into()),
            ("token_count", metrics.token_count.into()),
            ("step_seconds", step_seconds.into()),
        ]);
        row.extend(metrics.job_metrics);
        self.progress.report_step(step, self.logs.metrics.append(step, row)?);
        if let Some(sample) = metrics.sample {
            self.logs.samples.append(step, sample)?;
        }
        Ok(())
    }

    fn stop_before_update(&mut self, step: usize, loss: f64) -> Result<()> {
        let cause = format!("the gradient of step {step} is not finite (loss {loss})");
        if self.step == 0 {
            bail!("{cause}; a temperature or the models' weights overflow float32");
        }
        let path = self.write_checkpoint().context(cause.clone())?;
        bail!(
            "{cause}, and was not applied; {} has the weights before it. Start a new run with a lower --lr",
            path.display()
        )
    }

    fn stop_if_requested(&mut self, stop_request: &StopRequest) -> Result<()> {
        let Some(signal) = stop_request.get_signal() else { return Ok(()) };
        self.write_checkpoint()?;
        bail!(Interrupted { signal, step: self.step, run_path: self.run_path.to_owned() })
    }

    /// Returns the path of this step's checkpoint, once it is complete.
    fn write_checkpoint(&mut self) -> Result<PathBuf> {
        self.start_checkpoint()?;
        self.checkpoints.wait()?;
        Ok(self.run_path.join(format_checkpoint_name(self.step)))
    }

    fn start_checkpoint(&mut self) -> Result<()> {
        self.logs.sync()?;
        self.checkpoints.start_save(self.optimizer, self.step)?;
        (self.last_save, self.step_start) = (Instant::now(), Instant::now());
        Ok(())
    }

    fn evaluate(&mut self) -> Result<()> {
        let evaluation = self.optimizer.use_weights(WeightSelection::Averaged, || self.job.evaluate(self.step))?;
        let Some(evaluation) = evaluation else { return Ok(()) };
        self.progress.report_evaluation(self.step, &evaluation.metrics);
        if let Some(score) = evaluation.score {
            let best_score = Manifest::read_complete(&self.run_path.join(BEST_NAME)).and_then(|best| best.score);
            if best_score.is_none_or(|best_score| score > best_score) {
                self.save_model(BEST_NAME, Some(score))?;
                if let Some(pusher) = self.pusher.as_mut().filter(|_| self.step > 0) {
                    pusher.schedule_best_model();
                }
            }
        }
        self.logs.evaluations.append(self.step, evaluation.metrics)?;
        self.step_start = Instant::now();
        Ok(())
    }

    fn save_model(&mut self, name: &str, score: Option<f64>) -> Result<()> {
        let target = self.run_path.join(name);
        let result = StagingDirectory::create(&target).and_then(|staging| {
            let selection = if name == LAST_NAME { WeightSelection::Last } else { WeightSelection::Averaged };
            self.optimizer.use_weights(selection, || self.job.save_model(staging.path(), name))?;
            write_model_card(self.run_path, self.record, self.step, name, staging.path())?;
            staging.publish(Manifest { score, ..Manifest::new(self.step) })
        });
        result.with_context(|| format!("cannot write {}", target.display()))
    }
}
