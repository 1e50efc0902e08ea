"""Attention of one new token of each row, over a static cache of [key or value, row, kv head, position, head_dim]."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tuned.attention import require_cudnn
from tuned.compilation import compile_function
from tuned.decoder import Decoder, Shape, encode_positions
from tuned.layers import Rope, Weights
from tuned.variants import Method


class Cursor:
    """The position of the token being decoded, on the device, in the form that each method needs."""

    def __init__(self, model: Decoder, row_ends: Tensor, capacity: int) -> None:
        shape, device = model.shape, row_ends.device
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        # To FlashAttention, each kv head of each row is a sequence, so that nothing is transposed.
        self.sequence_ends = row_ends.repeat_interleave(shape.kv_head_count)
        self.query_offsets = torch.arange(len(self.sequence_ends) + 1, dtype=torch.int32, device=device)
        self.key_offsets = self.query_offsets * capacity
        self.key_counts = torch.ones_like(self.query_offsets[1:])
        self.score_bias = model.embedding.new_zeros(1, 1, shape.head_count // shape.kv_head_count, capacity)

    def move_to(self, position: Tensor) -> None:
        # A finished row reads one key.
        self.key_counts.copy_(torch.where(position + 1 < self.sequence_ends, position + 1, 1))
        key_positions = torch.arange(self.score_bias.shape[-1], device=position.device)
        self.score_bias.copy_(torch.where(key_positions <= position, 0.0, -torch.inf))
        self.position.copy_(position)


def append_to_cache(shape: Shape, weights: Weights, qkv: Tensor, rope: Rope, cache: Tensor, position: Tensor) -> Tensor:
    """Returns the query, as [row, kv head, head in its group, head_dim]."""
    rope = (rope[0][position], rope[1][position])
    query, key_value = qkv.unflatten(1, (-1, shape.head_dim)).tensor_split([shape.head_count], dim=1)
    # Keys and values share one kernel: both are rotated, and the rotated values are discarded.
    key_value = key_value.unflatten(1, (2, -1)).transpose(0, 1)
    rotated = encode_positions(key_value, weights.get("key_norm"), rope, shape.epsilon)
    is_key = torch.arange(2, device=qkv.device).view(2, 1, 1, 1) == 0
    cache[:, :, :, position] = torch.where(is_key, rotated, key_value)[:, :, :, None]
    query = encode_positions(query, weights.get("query_norm"), rope, shape.epsilon)
    return query.unflatten(1, (shape.kv_head_count, -1)).contiguous()


def attend_by_reduction(query: Tensor, cache: Tensor, score_bias: Tensor, is_fused: bool) -> Tensor:
    scores = (query[:, :, :, None].float() * cache[0, :, :, None]).sum(-1) * query.shape[-1] ** -0.5 + score_bias
    scores = scores[:, :, :, None]
    if is_fused:
        # Repeating the softmax for each output channel lets Inductor fuse it with the reduction over values.
        scores = scores.expand(*query.shape, -1)
    return (scores.softmax(-1) * cache[1].mT[:, :, None]).sum(-1).to(query.dtype)


def attend_to_live_keys(query: Tensor, cache: Tensor, cursor: Cursor) -> Tensor:
    """Split-KV FlashAttention. `query` may have only the first rows of `cache`."""
    count, capacity = query.shape[0] * query.shape[1], cache.shape[3]
    key_counts = cursor.key_counts[:count]
    if not query.is_cuda:
        mask = torch.arange(capacity) < key_counts.view(*query.shape[:2], 1, 1)
        return scaled_dot_product_attention(query, *cache[:, : len(query)], mask)
    key, value = cache.view(2, -1, 1, query.shape[-1])
    sizes = (cursor.query_offsets[: count + 1], cursor.key_offsets[: count + 1], 1, capacity)
    outputs = torch.ops.aten._flash_attention_forward(
        query.flatten(0, 1), key, value, *sizes, 0.0, False, False, seqused_k=key_counts
    )
    return outputs[0].reshape(query.shape)


class DecodeAttention:
    def __init__(self, model: Decoder, cursor: Cursor, row_count: int, method: Method) -> None:
        self.model, self.cursor, self.algorithm = model, cursor, method.algorithm
        self.append_to_cache = compile_function(append_to_cache, method.get_options())
        self.attend_by_reduction = compile_function(attend_by_reduction, method.get_options())
        self.output = model.embedding.new_zeros(row_count, model.shape.head_count * model.shape.head_dim)

    def __call__(self, weights: Weights, qkv: Tensor, cache: Tensor, live_row_count: int) -> Tensor:
        """Returns [row, head x head_dim]. Rows from `live_row_count` on are arbitrary."""
        model, cursor = self.model, self.cursor
        query = self.append_to_cache(model.shape, weights, qkv, model.rope, cache, cursor.position)
        if self.algorithm == "cudnn":
            with require_cudnn(query.device):
                return scaled_dot_product_attention(query, *cache, cursor.score_bias).flatten(1)
        if self.algorithm != "flash":
            is_fused = self.algorithm == "fused-reduction"
            return self.attend_by_reduction(query, cache, cursor.score_bias, is_fused).flatten(1)
        # With fewer rows, FlashAttention splits each row's keys among more blocks.
        attended = attend_to_live_keys(query[:live_row_count], cache, cursor).flatten(1)
        if live_row_count == len(query):
            return attended
        self.output[:live_row_count] = attended
        return self.output
