"""RLCD in eager PyTorch: transformers' ModernBERT, padded batches, autocast and default AdamW."""

from pathlib import Path

import torch
from eager_update import update_weights
from item_steps import measure_training, replay_training
from measurement import REPLAY_SETTINGS, Metrics, Settings, measure_matmul_rate
from rlcd_steps import QUESTION_TYPE_COUNT, compute_loss, create_labels, pad_rows
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import ModernBertConfig, ModernBertModel
from workloads import JsonObject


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
        self.type_emb = nn.Embedding(QUESTION_TYPE_COUNT, size)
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


class Trainer:
    """The model has float32 weights; `settings.dtype` is that of autocast."""

    def __init__(self, workload: JsonObject, settings: Settings) -> None:
        self.device = device = settings.device
        with device:
            self.model = PaddedLaya(workload["model"], workload["dropout"], settings.recomputes).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=workload["learning_rate"])
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=settings.dtype == torch.bfloat16)
        self.labels = create_labels(workload["items"], device)
        self.token_mask = pad_rows([[True] * item["length"] for item in workload["items"]]).to(device)

    def train_on_items(self, token_ids: list[Tensor]) -> Metrics:
        tokens = {"token_ids": pad_rows(token_ids).to(self.device), "token_mask": self.token_mask}
        with self.autocast:
            logits = self.model(self.labels | tokens)
        loss = compute_loss(logits, self.labels)
        loss.backward()
        return update_weights(self.model, self.optimizer, {"loss": loss})


def measure_workload(workload: JsonObject, settings: Settings) -> JsonObject:
    report = measure_training(Trainer(workload, settings).train_on_items, workload, settings)
    return report | {
        "recomputes_activations": settings.recomputes,
        "matmul_teraflops_per_second": measure_matmul_rate(settings),
    }


def replay_steps(workload: JsonObject, directory: Path) -> list[Metrics]:
    trainer, tensors = Trainer(workload, REPLAY_SETTINGS), load_file(directory / "model.safetensors")
    trainer.model.load_state_dict({name: tensors[name] for name in trainer.model.state_dict()})
    return replay_training(trainer.train_on_items, directory)
