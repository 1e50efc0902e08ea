"""RLCD in eager PyTorch: transformers' ModernBERT, padded batches, autocast and default AdamW.

A workload is the `workload` object of a `retort bench --json` report. As a script, this replays the steps in a
directory that holds `workload.json`, `token_ids.json` and `model.safetensors`, and prints each step's results.
"""

import argparse
import json
from pathlib import Path

import torch
from measurement import JsonObject, create_report, read_clock, update_weights
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import ModernBertConfig, ModernBertModel

SCORE_TYPE = 1


class PaddedLaya(nn.Module):
    """Has the checkpoint's tensor names, without the act head, which no loss reaches."""

    def __init__(self, config: JsonObject, dropout: float, recomputes: bool) -> None:
        super().__init__()
        size, self.recomputes = config["hidden_size"], recomputes
        thetas = {"full_attention": config["global_rope_theta"], "sliding_attention": config["local_rope_theta"]}
        encoder_config = ModernBertConfig(
            **{key: config[key] for key in ("vocab_size", "hidden_size", "intermediate_size", "pad_token_id")},
            **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")),
            num_hidden_layers=config["layer_count"],
            num_attention_heads=config["head_count"],
            local_attention=2 * config["window_radius"],
            layer_types=["full_attention" if flag else "sliding_attention" for flag in config["is_layer_global"]],
            rope_parameters={kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in thetas.items()},
        )
        self.encoder = ModernBertModel(encoder_config)
        if recomputes:
            self.encoder.gradient_checkpointing_enable()
        self.type_emb = nn.Embedding(3, size)
        layers = (
            nn.TransformerEncoderLayer(size, size // 64, 4 * size, dropout, batch_first=True, norm_first=True)
            for _ in range(config["head_layer_count"])
        )
        self.head = nn.ModuleDict({"layers": nn.ModuleList(layers)})
        self.scorer = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size), nn.GELU(), nn.Linear(size, 1))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        hidden = self.encoder(batch["token_ids"], attention_mask=batch["token_mask"]).last_hidden_state
        hidden = hidden + self.type_emb(batch["question_types"])[:, None]
        for layer in self.head["layers"]:
            mask = {"src_key_padding_mask": ~batch["token_mask"]}
            hidden = (
                checkpoint(layer, hidden, **mask, use_reentrant=False) if self.recomputes else layer(hidden, **mask)
            )
        return self.scorer(hidden.take_along_dim(batch["marker_positions"][..., None], 1)).squeeze(-1)


def create_batch(items: list[JsonObject], token_ids: list[list[int]]) -> dict[str, Tensor]:
    columns: JsonObject = {
        "token_ids": token_ids,
        "token_mask": [[True] * len(row) for row in token_ids],
        "marker_positions": [item["marker_positions"] for item in items],
        "targets": [item["target"] for item in items],
        "option_mask": [[True] * len(item["target"]) for item in items],
    }
    batch = {
        name: nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        for name, rows in columns.items()
    }
    return batch | {"question_types": torch.tensor([item["question_type"] for item in items])}


def compute_loss(logits: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """Returns the mean loss of `--objective proper`."""
    mask, targets = batch["option_mask"], batch["targets"]
    log_probabilities = logits.float().masked_fill(~mask, -1e4).log_softmax(-1)
    probabilities = log_probabilities.exp()
    spherical_score = (targets * probabilities).sum(-1) / probabilities.norm(dim=-1)
    ranked_score = ((probabilities - targets).cumsum(-1).square() * mask).sum(-1) / (mask.sum(-1) - 1)
    is_ordinal = batch["question_types"] == SCORE_TYPE
    return -((targets * log_probabilities).sum(-1) + 0.5 * spherical_score - ranked_score * is_ordinal).mean()


class Trainer:
    """The model has float32 weights; `dtype` is that of autocast."""

    def __init__(self, workload: JsonObject, device: torch.device, dtype: torch.dtype, recomputes: bool) -> None:
        self.device = device
        with device:
            self.model = PaddedLaya(workload["model"], workload["dropout"], recomputes).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=workload["learning_rate"])
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)

    def train_on_batch(self, host_batch: dict[str, Tensor]) -> dict[str, float]:
        batch = {name: tensor.to(self.device) for name, tensor in host_batch.items()}
        with self.autocast:
            logits = self.model(batch)
        return update_weights(self.model, self.optimizer, {"loss": compute_loss(logits, batch)})


def measure_workload(
    workload: JsonObject, device: torch.device, dtype: torch.dtype, step_counts: tuple[int, int], recomputes: bool
) -> JsonObject:
    """`step_counts` has the warm-up steps and the timed ones."""
    torch.manual_seed(0)
    trainer, items, steps = Trainer(workload, device, dtype, recomputes), workload["items"], []
    for _ in range(sum(step_counts)):
        token_ids = [torch.randint(workload["model"]["vocab_size"], (item["length"],)).tolist() for item in items]
        batch, start = create_batch(items, token_ids), read_clock(device)
        metrics = trainer.train_on_batch(batch)
        steps.append({"seconds": read_clock(device) - start, **metrics})
    return create_report(steps, step_counts[0], device) | {"recomputes_activations": recomputes}


def replay_steps(directory: Path) -> list[dict[str, float]]:
    workload = json.loads((directory / "workload.json").read_text())
    trainer = Trainer(workload, torch.device("cpu"), torch.float32, recomputes=True)
    tensors = load_file(directory / "model.safetensors")
    trainer.model.load_state_dict({name: tensors[name] for name in trainer.model.state_dict()})
    steps = json.loads((directory / "token_ids.json").read_text())
    return [trainer.train_on_batch(create_batch(workload["items"], token_ids)) for token_ids in steps]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    print(json.dumps(replay_steps(parser.parse_args().directory)))
