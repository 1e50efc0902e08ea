"""The cases of `retort bench kernels` that are limited by arithmetic: matrix products and attention."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from measurement import Settings
from torch import Tensor
from torch.nn import functional

from tuned.attention import Sequences, attend_with_cudnn, attend_with_flash
from tuned.divergence import differentiate_heads
from tuned.operations import Operation, Operations, create_operand, find_lengths

EXPERT_SHARES = [200, 262, 215, 245]
MARKER_COUNT = 5
DROPOUT = 0.1


def create_matmul(settings: Settings, row_count: int, input_size: int, output_size: int) -> Operations:
    rows, gradient = (create_operand(settings, row_count, size) for size in (input_size, output_size))
    weight = create_operand(settings, output_size, input_size)
    pairs = {"forward": (rows, weight.T), "input gradient": (gradient, weight), "weight gradient": (gradient.T, rows)}
    flop_count = 2 * row_count * input_size * output_size
    return {name: Operation({"eager": torch.mm}, pair, flop_count=flop_count) for name, pair in pairs.items()}


def create_grouped_matmul(settings: Settings, row_count: int, input_size: int, output_size: int) -> Operations:
    def multiply_grouped(left: Tensor, right: Tensor) -> Tensor:
        return functional.grouped_mm(left, right, offs=ends)

    def multiply_each(left: Tensor, right: Tensor) -> list[Tensor]:
        """Takes the experts' row counts from the host, which a real layer would have to wait for."""
        groups = (left.split(counts), right) if right.dim() == 3 else (left.split(counts, 1), right.split(counts))
        return [first @ second for first, second in zip(*groups, strict=True)]

    counts = [share * row_count // sum(EXPERT_SHARES) for share in EXPERT_SHARES]
    ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32, device=settings.device)
    rows, gradient = (create_operand(settings, sum(counts), size) for size in (input_size, output_size))
    weight = create_operand(settings, len(counts), output_size, input_size)
    pairs = {"forward": (rows, weight.mT), "input gradient": (gradient, weight), "weight gradient": (gradient.T, rows)}
    flop_count = 2 * sum(counts) * input_size * output_size
    return {
        name: Operation({"grouped": multiply_grouped, "loop": multiply_each}, pair, flop_count=flop_count)
        for name, pair in pairs.items()
    }


def create_heads(settings: Settings, row_count: int, size: int, student_size: int, teacher_size: int) -> Operations:
    """`size` is the vocabulary's."""
    student, teacher = (
        (
            create_operand(settings, row_count, hidden_size),
            create_operand(settings, size, hidden_size) / hidden_size**0.5,
        )
        for hidden_size in (student_size, teacher_size)
    )
    weights = torch.ones(row_count, device=settings.device)
    implementations = {
        f"chunks of {count}": partial(differentiate_heads, chunk_weights=weights.view(-1, count), beta=0.5)
        for count in {min(row_count, 1024), min(row_count, 4096)}
    }
    flop_count = 2 * row_count * size * (3 * student_size + teacher_size)
    return {"forward and backward": Operation(dict(implementations), (student, teacher), flop_count=flop_count)}


def create_attention(
    settings: Settings,
    head_dim: int,
    head_count: int,
    kv_head_count: int,
    token_count: int,
    is_encoder: bool = False,
    window_radius: int = -1,
    has_dropout: bool = False,
    has_markers: bool = False,
) -> Operations:
    def count_visible_keys(position: int, length: int) -> int:
        if window_radius >= 0:
            return min(length, position + window_radius + 1) - max(0, position - window_radius)
        return length if is_encoder else position + 1

    keys, dropout = Sequences(find_lengths(token_count), settings.device), DROPOUT * has_dropout
    queries = Sequences([MARKER_COUNT] * len(keys.lengths), settings.device) if has_markers else keys
    shapes = [(sum(queries.lengths), head_count), (token_count, kv_head_count), (token_count, kv_head_count)]
    inputs = tuple(create_operand(settings, *shape, head_dim).requires_grad_() for shape in shapes)
    implementations = {
        "flash": lambda *qkv: attend_with_flash(qkv, keys, not is_encoder, window_radius, dropout, queries)
    }
    if not is_encoder:
        implementations["cudnn"] = lambda *qkv: attend_with_cudnn(qkv, keys, True)
    pairs = zip(queries.lengths, keys.lengths, strict=True)
    score_count = sum(count_visible_keys(position, length) for count, length in pairs for position in range(count))
    product_flop_count = 2 * head_count * head_dim * score_count
    forward = Operation(dict(implementations), inputs, flop_count=2 * product_flop_count)
    return {"forward": forward, "backward": replace(forward, is_backward=True, flop_count=5 * product_flop_count)}
