"""The steps of an opd workload, for any peer."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from measurement import Metrics, Settings, create_report, read_clock
from torch import Tensor, nn
from workloads import JsonObject


class Distiller(Protocol):
    def generate_sequences(self, prompts: Tensor) -> Tensor:
        """Returns [row, prompt and completion]. What follows the end of a row is arbitrary."""

    def train_on_sequences(self, token_ids: Tensor) -> Metrics: ...


def create_prompts(workload: JsonObject) -> Tensor:
    return torch.randint(workload["student"]["vocab_size"], (workload["batch_size"], workload["prompt_length"]))


def measure_distiller(distiller: Distiller, workload: JsonObject, settings: Settings) -> JsonObject:
    prompts, device, steps = create_prompts(workload), settings.device, []
    for _ in range(settings.warmup_step_count + settings.step_count):
        start = read_clock(device)
        token_ids = distiller.generate_sequences(prompts.to(device))
        rollout_end = read_clock(device)
        metrics = distiller.train_on_sequences(token_ids)
        end = read_clock(device)
        phases = {"rollout_seconds": rollout_end - start, "training_seconds": end - rollout_end}
        steps.append({"seconds": end - start, **phases, **metrics})
    return create_report(steps, settings)


def replay_training(train_on_sequences: Callable[[Tensor], Metrics], directory: Path) -> list[Metrics]:
    steps = json.loads((directory / "token_ids.json").read_text())
    batches = (nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True) for rows in steps)
    return [train_on_sequences(token_ids) for token_ids in batches]
