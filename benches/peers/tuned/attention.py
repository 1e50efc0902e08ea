"""Attention over packed sequences. It runs between compiled functions, so a change of backend compiles nothing."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


class Sequences:
    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device)

    def has_equal_lengths(self) -> bool:
        return len(set(self.lengths)) == 1


def require_cudnn(device: torch.device) -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
    return context if device.type == "cuda" else nullcontext()


def attend_with_cudnn(qkv: Sequence[Tensor], sequences: Sequences, is_causal: bool) -> Tensor:
    """As `attend_with_flash`, for sequences of equal length."""
    batched = (tensor.unflatten(0, (len(sequences.lengths), -1)).transpose(1, 2) for tensor in qkv)
    with require_cudnn(qkv[0].device):
        attended = scaled_dot_product_attention(*batched, is_causal=is_causal, enable_gqa=True)
    return attended.transpose(1, 2).reshape(len(qkv[0]), -1)


def attend_with_flash(
    qkv: Sequence[Tensor],
    sequences: Sequences,
    is_causal: bool,
    window_radius: int = -1,
    dropout: float = 0.0,
    query_sequences: Sequences | None = None,
) -> Tensor:
    """Takes [token, head, head_dim], and returns [token, head x head_dim]. A `window_radius` of -1 is no window."""
    queries = query_sequences or sequences
    if qkv[0].is_cuda:
        # The operator under `varlen_attn`, which has no dropout.
        sizes = (queries.offsets, sequences.offsets, max(queries.lengths), max(sequences.lengths))
        window = {"window_size_left": window_radius, "window_size_right": window_radius}
        return torch.ops.aten._flash_attention_forward(*qkv, *sizes, dropout, is_causal, False, **window)[0].flatten(1)
    outputs = []
    splits = (tensor.split(each.lengths) for tensor, each in zip(qkv, (queries, sequences, sequences), strict=True))
    for rows in zip(*splits, strict=True):
        distances = (torch.arange(len(rows[0]))[:, None] - torch.arange(len(rows[1]))).abs()
        mask = None if window_radius < 0 else distances <= window_radius
        heads = (tensor.transpose(0, 1)[None] for tensor in rows)
        attended = scaled_dot_product_attention(*heads, mask, dropout, is_causal, enable_gqa=True)
        outputs.append(attended[0].transpose(0, 1))
    return torch.cat(outputs).flatten(1)
