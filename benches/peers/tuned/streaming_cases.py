"""The cases of `retort bench kernels` that are limited by memory bandwidth."""

from dataclasses import replace

import torch
from measurement import Settings
from rlcd_steps import compute_loss, compute_sampled_loss, create_labels
from torch import Tensor
from torch.nn import functional

from tuned.decoder import apply_rms_norm, apply_swiglu, encode_positions
from tuned.divergence import differentiate_divergence
from tuned.encoder import apply_geglu
from tuned.layers import create_rope
from tuned.operations import Operations, create_floats, create_operand, create_operation, create_passes, find_lengths
from tuned.optimizer import ROW_SIZE, apply_adamw, compute_squared_norm
from tuned.product_cases import DROPOUT

EPSILON = 1e-6


def create_row_operations(settings: Settings, row_count: int, size: int) -> Operations:
    rows, bias = create_operand(settings, row_count, size), create_operand(settings, size)
    indices = torch.randint(row_count, (row_count,), device=settings.device)
    # One frequent target, as a frequent token gives.
    targets = indices // 2
    targets[1::16] = 2
    sums, addends = create_floats(settings, row_count // 2 + 3, size), create_floats(settings, row_count, size)
    return {
        "fill_zero": create_operation(lambda rows: rows.zero_(), rows),
        "gather_rows": create_operation(lambda rows: rows.index_select(0, indices), rows),
        "gather_rows to float32": create_operation(lambda rows: rows.index_select(0, indices).float(), rows),
        "scatter_add_rows": create_operation(lambda sums: sums.index_add_(0, targets, addends), sums),
        "add_bias": create_operation(lambda rows: rows.add_(bias), rows),
        "accumulate_bias_gradient": create_operation(lambda rows: rows.sum(0, dtype=torch.float32), rows),
    }


def create_norm(
    settings: Settings, row_count: int, size: int, is_rms: bool, has_bias: bool, has_dropout: bool
) -> Operations:
    def apply_norm(residual: Tensor, *weights: Tensor) -> Tensor:
        function = functional.rms_norm if is_rms else functional.layer_norm
        return function(residual, (size,), *weights, eps=EPSILON).to(dtype)

    def add_and_apply_norm(branch: Tensor, residual: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        residual = residual + (functional.dropout(branch, DROPOUT) if has_dropout else branch)
        return residual, apply_norm(residual, *weights)

    dtype, shapes = settings.dtype, [(row_count, size), *[(size,)] * (2 if has_bias or has_dropout else 1)]
    inputs = [create_floats(settings, *shape).requires_grad_() for shape in shapes]
    passes = create_passes(add_and_apply_norm, create_operand(settings, row_count, size).requires_grad_(), *inputs)
    return passes | {"norm": create_operation(apply_norm, *inputs), "residual and norm": passes["forward"]}


def create_rope_operations(
    settings: Settings, head_dim: int, head_count: int, kv_head_count: int, token_count: int, has_norm: bool
) -> Operations:
    def encode_both(query: Tensor, key: Tensor, query_gain: Tensor | None, key_gain: Tensor | None) -> list[Tensor]:
        return [encode_positions(query, query_gain, rope, EPSILON), encode_positions(key, key_gain, rope, EPSILON)]

    lengths = find_lengths(token_count)
    rope = create_rope(torch.arange(lengths[0], device=settings.device), head_dim, 1e4)
    shapes = [(len(lengths), lengths[0], count, head_dim) for count in (head_count, kv_head_count)]
    heads = [create_operand(settings, *shape).requires_grad_() for shape in shapes]
    gains = [create_operand(settings, head_dim).requires_grad_() if has_norm else None for _ in heads]
    passes = create_passes(encode_both, *heads, *gains)
    # PyTorch keeps its input for the backward pass, where retort, which works in place, copies it.
    return passes | {"training forward": passes["forward"]}


def create_head_norm(
    settings: Settings, row_count: int, head_count: int, head_dim: int, is_l2: bool, is_separate: bool
) -> Operations:
    heads = create_operand(settings, row_count, head_count, head_dim).requires_grad_()
    if is_l2:
        return create_passes(lambda heads: functional.normalize(heads, dim=-1), heads)
    gain = create_operand(settings, head_count if is_separate else 1, head_dim).requires_grad_()
    return create_passes(lambda heads, gain: apply_rms_norm(heads, gain, EPSILON), heads, gain)


def create_gate(settings: Settings, row_count: int, size: int, is_gelu: bool) -> Operations:
    gate_up = create_operand(settings, row_count, 2 * size).requires_grad_()
    return create_passes(apply_geglu if is_gelu else apply_swiglu, gate_up)


def create_activation(settings: Settings, row_count: int, size: int, is_gelu: bool, has_dropout: bool) -> Operations:
    def apply_activation(rows: Tensor) -> Tensor:
        activations = functional.gelu(rows + bias) if is_gelu else functional.relu(rows + bias)
        return functional.dropout(activations, DROPOUT) if has_dropout else activations

    bias = create_operand(settings, size)
    return create_passes(apply_activation, create_operand(settings, row_count, size).requires_grad_())


def create_routing(settings: Settings, expert_count: int, top_k: int, token_count: int, size: int) -> Operations:
    def select_experts(logits: Tensor) -> tuple[Tensor, Tensor]:
        weights, expert_ids = logits.softmax(-1).topk(top_k)
        return weights / weights.sum(-1, keepdim=True), expert_ids

    def route_tokens(logits: Tensor) -> tuple[Tensor, ...]:
        weights, expert_ids = select_experts(logits)
        sorted_ids, order = expert_ids.flatten().int().sort(stable=True)
        slots = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
        offsets = torch.searchsorted(sorted_ids, torch.arange(expert_count + 1, device=order.device).int())
        return weights, order, slots.view(-1, top_k), offsets

    def combine_experts(slot_rows: Tensor, weights: Tensor) -> Tensor:
        return (slot_rows[slots] * weights[..., None].to(slot_rows.dtype)).sum(1)

    def route_and_combine(logits: Tensor) -> tuple[Tensor, Tensor]:
        return combine_experts(slot_rows, select_experts(logits)[0]), logits.softmax(-1).mean(0)

    logits = create_floats(settings, token_count, expert_count)
    weights, order, slots, _ = route_tokens(logits)
    slot_tokens, slot_weights = order // top_k, weights.flatten()[order, None].to(settings.dtype)
    rows, slot_rows = create_operand(settings, token_count, size), create_operand(settings, token_count * top_k, size)
    gradient = replace(create_operation(route_and_combine, logits.clone().requires_grad_()), is_backward=True)
    return {
        "route_tokens": create_operation(route_tokens, logits),
        "dispatch": create_operation(lambda rows: rows.index_select(0, slot_tokens), rows),
        "weighted dispatch": create_operation(lambda rows: rows.index_select(0, slot_tokens) * slot_weights, rows),
        "combine": create_operation(lambda rows: rows[slots].sum(1), slot_rows),
        "weighted combine": create_operation(combine_experts, slot_rows, weights),
        "router gradient": gradient,
        "router task gradient": gradient,
    }


def create_divergence(settings: Settings, row_count: int, vocab_size: int) -> Operations:
    inputs = (*(create_operand(settings, row_count, vocab_size) for _ in range(2)), create_floats(settings, row_count))
    return {"compute_divergence": create_operation(differentiate_divergence, *inputs, 0.5)}


def create_cross_entropy(settings: Settings, row_count: int, vocab_size: int) -> Operations:
    def compute_sum(logits: Tensor) -> Tensor:
        return functional.cross_entropy(logits.float(), targets, reduction="sum")

    targets = torch.randint(vocab_size, (row_count,), device=settings.device)
    differentiate = torch.func.grad_and_value(compute_sum)
    logits = create_operand(settings, row_count, vocab_size)
    return {"compute_cross_entropy": create_operation(lambda logits: differentiate(logits), logits)}


def create_decision_loss(settings: Settings, group_size: int = 0) -> Operations:
    def compute_objective(logits: Tensor) -> Tensor:
        return compute_sampled_loss(logits, labels, group_size) if group_size else compute_loss(logits, labels)

    items = [
        {"marker_positions": [0], "target": [1 / count] * count, "question_type": index % 2}
        for index, count in enumerate([7, 5, 2] * 16)
    ]
    labels = create_labels(items, settings.device)
    differentiate = torch.func.grad_and_value(compute_objective)
    logits = create_floats(settings, *labels["targets"].shape)
    return {"compute_decision_loss": create_operation(lambda logits: differentiate(logits), logits)}


def create_update(settings: Settings, count: int) -> Operations:
    master, gradient, *moments = (create_floats(settings, count // ROW_SIZE, ROW_SIZE).abs_() for _ in range(4))
    coefficients = master.new_tensor([1.0, 0.99, 0.05, 1.0])
    inputs = (master, master.to(settings.dtype, copy=True), moments, gradient, coefficients)
    return {
        "compute_squared_norm": create_operation(compute_squared_norm, gradient),
        "update_parameters": create_operation(apply_adamw, *inputs),
    }
