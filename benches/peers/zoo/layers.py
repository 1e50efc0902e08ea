"""Attention, MLPs, experts and the layers that several architectures share."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from tuned.layers import apply_rope, create_rope
from workloads import JsonObject

Projection = partial(nn.Linear, bias=False)


def create_norm(config: JsonObject, size: int | None = None) -> nn.Module:
    return nn.RMSNorm(size or config["hidden_size"], config.get("layer_norm_epsilon") or config["rms_norm_eps"])


def rotate_heads(heads: Tensor, theta: float) -> Tensor:
    """`heads` is [row, position, head, channel]."""
    return apply_rope(heads, create_rope(torch.arange(heads.shape[1], device=heads.device), heads.shape[3], theta))


class CausalConvolution(nn.Conv1d):
    def __init__(self, size: int, kernel_size: int) -> None:
        super().__init__(size, size, kernel_size, groups=size, padding=kernel_size - 1)

    def forward(self, rows: Tensor) -> Tensor:
        return super().forward(rows.mT)[..., : rows.shape[1]].mT


class Attention(nn.Module):
    def __init__(self, config: JsonObject) -> None:
        super().__init__()
        size, self.head_count, self.theta = config["hidden_size"], config["num_attention_heads"], config["rope_theta"]
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (Projection(size, size) for _ in range(4))

    def project_heads(self, rows: Tensor) -> list[Tensor]:
        return [layer(rows).unflatten(2, (self.head_count, -1)) for layer in (self.q_proj, self.k_proj, self.v_proj)]

    def forward(self, rows: Tensor) -> Tensor:
        query, key, value = self.project_heads(rows)
        heads = (rotate_heads(query, self.theta), rotate_heads(key, self.theta), value)
        attended = functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in heads), is_causal=True)
        return self.o_proj(attended.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, config: JsonObject) -> None:
        super().__init__()
        size, width = config["hidden_size"], config["intermediate_size"]
        self.gate_proj, self.up_proj, self.down_proj = (
            Projection(size, width),
            Projection(size, width),
            Projection(width, size),
        )

    def forward(self, rows: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(rows)) * self.up_proj(rows))


class Experts(nn.Module):
    """`forward` leaves the layer's router loss in `loss`."""

    def __init__(self, config: JsonObject, is_deep: bool) -> None:
        super().__init__()
        expert_count, self.is_deep = 8 if is_deep else 4, is_deep
        self.router = Projection(config["hidden_size"], expert_count)
        self.experts = nn.ModuleList(Mlp(config) for _ in range(expert_count))
        self.shared_name = "shared_expert" if is_deep else "shared"
        self.add_module(self.shared_name, Mlp(config))

    def forward(self, batch: Tensor) -> Tensor:
        rows, top_k = batch.flatten(0, 1), 2
        logits = self.router(rows).float()
        probabilities = logits.softmax(-1)
        weights, expert_ids = probabilities.topk(top_k)
        weights = weights / weights.sum(-1, keepdim=True)
        output = self.get_submodule(self.shared_name)(rows).float()
        for index, expert in enumerate(self.experts):
            tokens, choices = torch.where(expert_ids == index)
            output = output.index_add(0, tokens, expert(rows[tokens]) * weights[tokens, choices, None])
        fractions = expert_ids.flatten().bincount(minlength=len(self.experts)) / len(rows)
        balance = 0.01 * len(self.experts) * (fractions * probabilities.mean(0)).sum()
        self.loss = balance + 0.001 * logits.logsumexp(-1).square().mean() if self.is_deep else balance / top_k
        return output.view_as(batch)
