"""Tuned pretraining and SFT: packed rows, compiled layers, a chunked cross-entropy and CUDA graphs."""

from dataclasses import replace
from pathlib import Path

import torch
from item_steps import measure_training, replay_training
from measurement import REPLAY_SETTINGS, Metrics, Settings
from torch import Tensor, nn
from workloads import JsonObject

from tuned.compilation import GraphedFunction, compile_function, set_up_device
from tuned.decoder import Decoder
from tuned.head import differentiate_head
from tuned.layers import open_weights
from tuned.micro_batches import Limits, create_micro_batches
from tuned.optimizer import FlatAdamW


@compile_function
def differentiate_cross_entropy(logits: Tensor, targets: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
    log_probabilities = logits.float().log_softmax(-1)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = (log_probabilities.exp() - is_target.float()) * row_weights[:, None]
    return -(log_probabilities.gather(1, targets[:, None])[:, 0] * row_weights).sum(), gradient.to(logits.dtype)


class Trainer:
    def __init__(self, workload: JsonObject, settings: Settings, limits: Limits, directory: Path | None = None) -> None:
        config, device, prompt_length = workload["model"], settings.device, workload["prompt_length"]
        lengths = [item["length"] for item in workload["items"]]
        self.model = Decoder(config, open_weights(directory, settings), max(lengths))
        self.optimizer = FlatAdamW(self.model.list_parameters(), workload["learning_rate"])
        completion_lengths = [length - prompt_length for length in lengths]
        self.micro_batches = create_micro_batches(config, prompt_length, completion_lengths, limits, device)
        self.token_ids = torch.zeros(len(lengths), max(lengths), dtype=torch.long, device=device)
        self.loss = torch.zeros((), device=device)
        self.replay_step = GraphedFunction(self.run_step, device)

    def run_step(self) -> None:
        self.loss.zero_()
        token_ids = self.token_ids.flatten()
        for index, batch in enumerate(self.micro_batches):
            uses_cudnn = batch.sequences.has_equal_lengths()
            hidden = self.model.compute_hidden(
                token_ids[batch.token_indices], batch.sequences, uses_cudnn, batch.loss_indices
            )
            self.backpropagate(
                hidden, token_ids[batch.token_indices[batch.loss_indices] + 1], batch.chunk_weights, index > 0
            )
        self.optimizer.update_weights()

    def backpropagate(self, hidden: Tensor, targets: Tensor, chunk_weights: Tensor, accumulates: bool) -> None:
        def differentiate_logits(logits: Tensor, rows: slice, row_weights: Tensor) -> tuple[Tensor, Tensor]:
            return differentiate_cross_entropy(logits, targets[rows].clone(), row_weights)

        outputs = (hidden, self.model.get_head())
        loss, *gradients = differentiate_head(*outputs, chunk_weights, differentiate_logits)
        self.optimizer.backpropagate(outputs, gradients, accumulates)
        self.loss += loss

    def train_on_items(self, token_ids: list[Tensor]) -> Metrics:
        self.token_ids.copy_(nn.utils.rnn.pad_sequence(token_ids, batch_first=True))
        self.replay_step()
        return {"loss": self.loss.item(), "gradient_norm": self.optimizer.gradient_norm.item()}


def measure_workload(workload: JsonObject, settings: Settings) -> JsonObject:
    set_up_device(settings.device)
    trainer = Trainer(workload, settings, Limits())
    return measure_training(trainer.train_on_items, workload, replace(settings, warmup_step_count=1))


def run_compilation_job(workload: JsonObject, settings: Settings, _job: str) -> None:
    set_up_device(settings.device)
    Trainer(workload, settings, Limits()).replay_step()


def replay_steps(workload: JsonObject, directory: Path) -> list[Metrics]:
    set_up_device(REPLAY_SETTINGS.device)
    trainer = Trainer(workload, REPLAY_SETTINGS, Limits.for_replay(workload["model"]), directory)
    return replay_training(trainer.train_on_items, directory)
