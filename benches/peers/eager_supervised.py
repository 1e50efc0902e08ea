"""Pretraining, SFT and DPO in eager PyTorch: padded batches, autocast, whole logits and default AdamW."""

from pathlib import Path

import torch
from eager_update import update_weights
from item_steps import measure_training, replay_training
from measurement import REPLAY_SETTINGS, Metrics, Settings, measure_matmul_rate
from random_models import create_random_model
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from workloads import JsonObject
from zoo.model import ZooModel

IGNORED_TARGET = -100


class Trainer:
    """The model has float32 weights; `settings.dtype` is that of autocast."""

    def __init__(self, workload: JsonObject, settings: Settings) -> None:
        self.workload, self.device, config = workload, settings.device, workload["model"]
        if config["model_type"] in ("llama", "qwen2"):
            self.model = create_random_model(config, self.device, torch.float32)
        else:
            self.model = ZooModel(config).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.train().parameters(), lr=workload["learning_rate"])
        self.autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=settings.dtype == torch.bfloat16)

    def train_on_items(self, token_ids: list[Tensor]) -> Metrics:
        prompt_length, beta = self.workload["prompt_length"], self.workload["dpo_beta"]
        rows = nn.utils.rnn.pad_sequence(token_ids, batch_first=True, padding_value=IGNORED_TARGET).to(self.device)
        # The padding is on the right, where causal attention needs no mask for it.
        inputs, targets = rows[:, :-1].clamp(min=0), rows[:, prompt_length:]
        with self.autocast:
            if isinstance(self.model, ZooModel):
                logits, router_loss = self.model(inputs)
            else:
                logits, router_loss = self.model(inputs, logits_to_keep=targets.shape[1], use_cache=False).logits, 0
        losses = functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
        if beta is None:
            loss = losses.sum() / (targets != IGNORED_TARGET).sum() + router_loss
        else:
            # As in retort, the reference's log-ratios are computed beforehand; the workload's are 0.
            chosen_losses, rejected_losses = losses.view(-1, 2, targets.shape[1]).sum(-1).unbind(1)
            loss = -functional.logsigmoid(beta * (rejected_losses - chosen_losses)).mean()
        loss.backward()
        return update_weights(self.model, self.optimizer, {"loss": loss})


def measure_workload(workload: JsonObject, settings: Settings) -> JsonObject:
    report = measure_training(Trainer(workload, settings).train_on_items, workload, settings)
    return report | {"matmul_teraflops_per_second": measure_matmul_rate(settings)}


def replay_steps(workload: JsonObject, directory: Path) -> list[Metrics]:
    trainer, tensors = Trainer(workload, REPLAY_SETTINGS), load_file(directory / "model.safetensors")
    for name, parameter in trainer.model.named_parameters():
        parameter.data.copy_(tensors.pop(name))
    if tensors:
        raise KeyError(f"the peer lacks {sorted(tensors)}")
    return replay_training(trainer.train_on_items, directory)
