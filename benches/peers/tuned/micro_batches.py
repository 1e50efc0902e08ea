"""Packs the rows of a step into micro-batches of one shape, so that one compilation serves them all."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from workloads import JsonObject

from tuned.attention import Sequences


@dataclass(frozen=True)
class Limits:
    # Tokens x hidden size. For Qwen3-0.6B, the default keeps 30 GB of activations.
    activation_count: int = 24_000_000
    chunk_logit_count: int = 4096 * 151936

    @classmethod
    def for_replay(cls, config: JsonObject) -> "Limits":
        """Small, so that a replay covers accumulation over micro-batches and chunks."""
        return cls(activation_count=32 * config["hidden_size"], chunk_logit_count=8 * config["vocab_size"])


@dataclass(frozen=True)
class MicroBatch:
    # Into the padded rows, flattened.
    token_indices: Tensor
    sequences: Sequences
    # Of the tokens that predict a completion's token.
    loss_indices: Tensor
    # [chunk, row]: each loss token's share of the step's loss, and 0 for padding.
    chunk_weights: Tensor


def create_micro_batches(
    config: JsonObject, prompt_length: int, completion_lengths: list[int], limits: Limits, device: torch.device
) -> list[MicroBatch]:
    # The last token of a row predicts nothing.
    lengths = [prompt_length + length - 1 for length in completion_lengths]
    group_count = min(len(lengths), math.ceil(sum(lengths) * config["hidden_size"] / limits.activation_count))
    groups: list[list[int]] = [[] for _ in range(group_count)]
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        min(groups, key=lambda rows: sum(lengths[each] for each in rows)).append(row)

    token_count = max(sum(lengths[row] for row in rows) for rows in groups)
    loss_count = max(sum(completion_lengths[row] for row in rows) for rows in groups)
    chunk_count = math.ceil(loss_count * config["vocab_size"] / limits.chunk_logit_count)
    # cuBLAS needs sizes that are multiples of 8 for its fastest kernels.
    padded_loss_count = chunk_count * 8 * math.ceil(loss_count / chunk_count / 8)
    row_stride = prompt_length + max(completion_lengths)

    def pad_vector(vector: Tensor, count: int) -> Tensor:
        return functional.pad(vector, (0, count - len(vector))).to(device)

    def pack_rows(rows: list[int]) -> MicroBatch:
        indices = torch.cat([row * row_stride + torch.arange(lengths[row]) for row in rows])
        loss_indices = (indices % row_stride >= prompt_length - 1).nonzero()[:, 0]
        weights = torch.full((len(loss_indices),), 1 / sum(completion_lengths))
        padding = [token_count - len(indices)] if token_count > len(indices) else []
        return MicroBatch(
            pad_vector(indices, token_count),
            Sequences([lengths[row] for row in rows] + padding, device),
            pad_vector(loss_indices, padded_loss_count),
            pad_vector(weights, padded_loss_count).view(chunk_count, -1),
        )

    return [pack_rows(rows) for rows in groups]
