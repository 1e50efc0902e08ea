"""Tuned on-policy distillation, and the selection of its fastest variant."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from measurement import REPLAY_SETTINGS, Metrics, Settings, get_trial_seconds, run_trial
from opd_steps import create_prompts, measure_distiller, replay_training
from torch import Tensor
from workloads import JsonObject, get_completion_lengths

from tuned.compilation import GraphedFunction, set_up_device
from tuned.decoder import Decoder
from tuned.divergence import METRIC_NAMES, differentiate_heads
from tuned.layers import open_weights
from tuned.micro_batches import Limits, create_micro_batches
from tuned.optimizer import FlatAdamW
from tuned.rollout import Rollout
from tuned.variants import DEFAULT_VARIANT, list_alternatives


def create_decoder(workload: JsonObject, role: str, settings: Settings, directory: Path | None = None) -> Decoder:
    max_length = workload["prompt_length"] + workload["completion_length"]
    return Decoder(workload[role], open_weights(directory and directory / role, settings), max_length)


class Trainer:
    def __init__(self, workload: JsonObject, settings: Settings, limits: Limits, directory: Path | None = None) -> None:
        self.beta, self.device = workload["beta"], settings.device
        self.student = create_decoder(workload, "student", settings, directory)
        self.teacher = create_decoder(workload, "teacher", settings, directory)
        self.optimizer = FlatAdamW(self.student.list_parameters(), workload["learning_rate"])
        lengths = get_completion_lengths(workload)
        self.micro_batches = create_micro_batches(
            workload["student"], workload["prompt_length"], lengths, limits, self.device
        )
        shape = (len(lengths), workload["prompt_length"] + max(lengths))
        self.token_ids = torch.randint(workload["student"]["vocab_size"], shape, device=self.device)
        self.metrics = torch.zeros(len(METRIC_NAMES), device=self.device)
        # On other GPUs, `grouped_mm` reads its offsets on the host.
        has_grouped_kernel = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device)[0] in (9, 10)
        self.is_capturable = has_grouped_kernel or "num_experts" not in workload["teacher"]
        self.replay_gradient = GraphedFunction(partial(self.compute_gradient, False), self.device, self.is_capturable)
        self.replay_update = GraphedFunction(self.optimizer.update_weights, self.device)

    def compute_gradient(self, uses_cudnn: bool) -> None:
        self.metrics.zero_()
        for index, batch in enumerate(self.micro_batches):
            inputs = (self.token_ids.flatten()[batch.token_indices], batch.sequences, uses_cudnn, batch.loss_indices)
            with torch.no_grad():
                teacher = (self.teacher.compute_hidden(*inputs), self.teacher.get_head())
            student = (self.student.compute_hidden(*inputs), self.student.get_head())
            metrics, *gradients = differentiate_heads(student, teacher, batch.chunk_weights, self.beta)
            self.optimizer.backpropagate(student, gradients, accumulates=index > 0)
            self.metrics += metrics

    def train_on_sequences(self, token_ids: Tensor) -> Metrics:
        self.token_ids.copy_(token_ids)
        self.replay_gradient()
        self.replay_update()
        values = torch.cat([self.metrics, self.optimizer.gradient_norm[None]]).tolist()
        return dict(zip((*METRIC_NAMES, "gradient_norm"), values, strict=True))

    def measure_backend(self, uses_cudnn: bool) -> JsonObject:
        function = GraphedFunction(partial(self.compute_gradient, uses_cudnn), self.device, self.is_capturable)
        return {"seconds": function.measure_seconds(), "loss": self.metrics[0].item()}


class Distiller:
    """Selects the fastest decode variant and attention backend on the device at hand."""

    def __init__(self, workload: JsonObject, settings: Settings) -> None:
        self.trainer = Trainer(workload, settings, Limits())
        self.rollout = Rollout(self.trainer.student.detach(), workload)
        self.train_on_sequences = self.trainer.train_on_sequences
        self.report: JsonObject = {}
        self.select_decode_variant(workload, settings.failed_jobs)
        if all(batch.sequences.has_equal_lengths() for batch in self.trainer.micro_batches):
            self.select_training_backend()

    def select_decode_variant(self, workload: JsonObject, failed_jobs: dict[str, str]) -> None:
        """Tries each alternative in turn, and keeps it if it is faster."""
        prompts, trials = create_prompts(workload), []
        best: JsonObject = {"variant": DEFAULT_VARIANT}
        for job, change in {"rollout": {}, **list_alternatives(workload)}.items():
            variant = best["variant"] | change
            measure = partial(self.rollout.measure_variant, variant, prompts)
            result = {"error": failed_jobs[job]} if change and job in failed_jobs else run_trial(measure)
            trials.append({"variant": variant, **result})
            best = min(best, trials[-1], key=get_trial_seconds)
        if "seconds" not in best:
            raise RuntimeError(f"every decode variant failed: {trials}")
        self.rollout.set_variant(best["variant"])
        self.report |= {"decode_variant": best["variant"], "decode_trials": trials}

    def select_training_backend(self) -> None:
        trials = {
            name: run_trial(partial(self.trainer.measure_backend, name == "cudnn")) for name in ("flash", "cudnn")
        }
        name = min(trials, key=lambda name: get_trial_seconds(trials[name]))
        self.rollout.uses_cudnn = name == "cudnn"
        self.trainer.replay_gradient.function = partial(self.trainer.compute_gradient, name == "cudnn")
        self.report |= {"training_backend": name, "training_trials": trials}

    def generate_sequences(self, prompts: Tensor) -> Tensor:
        token_ids = self.rollout.generate_sequences(prompts)
        # Only in the warm-up step.
        if "cache_error" not in self.report:
            self.report["cache_error"] = self.rollout.check_cache()
        return token_ids


def measure_workload(workload: JsonObject, settings: Settings) -> JsonObject:
    set_up_device(settings.device)
    distiller = Distiller(workload, settings)
    return measure_distiller(distiller, workload, replace(settings, warmup_step_count=1)) | distiller.report


def run_compilation_job(workload: JsonObject, settings: Settings, job: str) -> None:
    set_up_device(settings.device)
    if job == "training":
        trainer = Trainer(workload, settings, Limits())
        trainer.train_on_sequences(trainer.token_ids)
        return
    rollout, prompts = Rollout(create_decoder(workload, "student", settings), workload), create_prompts(workload)
    if job == "rollout":
        rollout.generate_sequences(prompts)
    else:
        rollout.measure_variant(DEFAULT_VARIANT | list_alternatives(workload)[job], prompts)


def replay_steps(workload: JsonObject, directory: Path) -> list[Metrics]:
    set_up_device(REPLAY_SETTINGS.device)
    limits = Limits.for_replay(workload["student"])
    return replay_training(Trainer(workload, REPLAY_SETTINGS, limits, directory).train_on_sequences, directory)
