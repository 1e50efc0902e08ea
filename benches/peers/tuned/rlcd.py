"""Tuned RLCD: a whole step is one CUDA graph."""

from dataclasses import replace
from pathlib import Path

import torch
from item_steps import measure_training, replay_training
from measurement import REPLAY_SETTINGS, Metrics, Settings
from rlcd_steps import compute_loss, create_labels
from torch import Tensor
from workloads import JsonObject

from tuned.compilation import GraphedFunction, compile_function, set_up_device
from tuned.encoder import PackedLaya
from tuned.layers import open_weights
from tuned.optimizer import FlatAdamW


class Trainer:
    def __init__(self, workload: JsonObject, settings: Settings, directory: Path | None = None) -> None:
        set_up_device(settings.device)
        self.labels = create_labels(workload["items"], settings.device)
        self.model = PackedLaya(workload, self.labels, open_weights(directory, settings))
        self.optimizer = FlatAdamW(self.model.list_parameters(), workload["learning_rate"])
        self.token_ids = torch.zeros_like(self.model.items.positions)
        self.metrics = torch.zeros(2, device=settings.device)
        self.compute_loss = compile_function(compute_loss)
        self.replay_step = GraphedFunction(self.run_step, settings.device)

    def run_step(self) -> None:
        loss = self.compute_loss(self.model.compute_logits(self.token_ids), self.labels)
        self.optimizer.backpropagate([loss], None, accumulates=False)
        self.optimizer.update_weights()
        torch.stack([loss.detach(), self.optimizer.gradient_norm], out=self.metrics)

    def train_on_items(self, token_ids: list[Tensor]) -> Metrics:
        self.token_ids.copy_(torch.cat(token_ids))
        self.replay_step()
        return dict(zip(("loss", "gradient_norm"), self.metrics.tolist(), strict=True))


def measure_workload(workload: JsonObject, settings: Settings) -> JsonObject:
    return measure_training(
        Trainer(workload, settings).train_on_items, workload, replace(settings, warmup_step_count=1)
    )


def run_compilation_job(workload: JsonObject, settings: Settings, job: str) -> None:
    measure_workload(workload, replace(settings, step_count=1))


def replay_steps(workload: JsonObject, directory: Path) -> list[Metrics]:
    return replay_training(Trainer(workload, REPLAY_SETTINGS, directory).train_on_items, directory)
