"""Sampling at temperature 1 with a static cache, replayed as CUDA graphs with no host synchronization."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from workloads import JsonObject, get_completion_lengths, get_generation_count

from tuned.attention import Sequences
from tuned.compilation import GraphedFunction, compile_function
from tuned.decode_attention import Cursor, DecodeAttention
from tuned.decode_projections import create_projections
from tuned.decoder import Decoder, apply_rms_norm
from tuned.variants import DEFAULT_VARIANT, METHODS, Variant

MAX_TOKENS_PER_GRAPH = 20
MAX_SAMPLING_BLOCK_SIZE = 128
# Of the cache's relative error. Rounding gives 2^-9 or 2^-24 in each of a few hundred operations.
MAX_CACHE_ERRORS = {torch.bfloat16: 0.1, torch.float32: 1e-4}


def sample_tokens(logits: Tensor) -> Tensor:
    """Gumbel-max sampling, in two stages because Inductor does not split an argmax. Returns [row, 1]."""
    block_size = math.gcd(logits.shape[1], MAX_SAMPLING_BLOCK_SIZE)
    blocks = logits.float().unflatten(1, (-1, block_size))
    maxima, offsets = (blocks - (-torch.rand_like(blocks).log()).log()).max(-1)
    block_index = maxima.argmax(-1, keepdim=True)
    return block_index * block_size + offsets.gather(1, block_index)


def arrange_as_cache(key: Tensor, value: Tensor, sequence_count: int) -> Tensor:
    return torch.stack([key, value]).unflatten(1, (sequence_count, -1)).transpose(2, 3)


@compile_function
def store_prompts(cache_prefix: Tensor, key: Tensor, value: Tensor, prompt_indices: Tensor) -> None:
    cache_prefix.copy_(arrange_as_cache(key, value, len(key) // cache_prefix.shape[3])[:, prompt_indices])


class Rollout:
    """Keeps its rows in order of descending length, so that the unfinished ones are the first."""

    def __init__(self, model: Decoder, workload: JsonObject) -> None:
        self.model, self.device, self.prompt_length = model, model.embedding.device, workload["prompt_length"]
        lengths, order = torch.tensor(get_completion_lengths(workload)).sort(descending=True, stable=True)
        row_count, decode_count = len(lengths), int(lengths[0]) - 1
        if decode_count == 0:
            raise ValueError("completion_length is 1, so there is nothing to decode")
        self.tokens_per_graph = max(count for count in range(1, MAX_TOKENS_PER_GRAPH + 1) if decode_count % count == 0)
        # For each replay. A power of two, so that there are few graphs.
        self.live_row_counts = [
            min(row_count, 1 << (int((lengths > start + 1).sum()) - 1).bit_length())
            for start in range(0, decode_count, self.tokens_per_graph)
        ]
        self.row_ends = (self.prompt_length + lengths).to(self.device)
        self.inverse_order = order.argsort().to(self.device)
        self.prompt_indices = (order // get_generation_count(workload)).to(self.device)
        self.prompt_sequences = Sequences([self.prompt_length] * workload["batch_size"], self.device)
        self.prompts = self.row_ends.new_zeros(workload["batch_size"], self.prompt_length)
        self.token_ids = self.row_ends.new_zeros(row_count, self.prompt_length + decode_count + 1)

        capacity = math.ceil(self.token_ids.shape[1] / 16) * 16
        cache_shape = (2, row_count, model.shape.kv_head_count, capacity, model.shape.head_dim)
        self.caches = [model.embedding.new_zeros(cache_shape) for _ in model.layers]
        self.cursor = Cursor(model, self.row_ends, capacity)
        self.embedded = model.embedding.new_zeros(row_count, model.embedding.shape[1])
        self.zero_delta = torch.zeros_like(self.embedded)
        self.compiled_append_token = compile_function(self.append_token)
        self.uses_cudnn = False
        self.replay_prefill = GraphedFunction(self.prefill_cache, self.device)
        self.set_variant(DEFAULT_VARIANT)

    def set_variant(self, variant: Variant) -> None:
        methods = {part: METHODS[part][name] for part, name in variant.items()}
        self.projections = create_projections(methods["projection"], self.zero_delta)
        self.attend = DecodeAttention(self.model, self.cursor, len(self.token_ids), methods["attention"])
        self.decode_graphs = {
            count: GraphedFunction(partial(self.decode_tokens, count), self.device) for count in self.live_row_counts
        }

    def append_token(self, residual: Tensor, delta: Tensor) -> None:
        normed = apply_rms_norm(residual + delta, self.model.final_norm, self.model.shape.epsilon)
        sampled, position = sample_tokens(functional.linear(normed, self.model.embedding)), self.cursor.position + 1
        self.token_ids[:, position] = sampled
        self.embedded.copy_(self.model.embedding[sampled[:, 0]])
        self.cursor.move_to(position)

    def prefill_cache(self) -> None:
        def store_layer(index: int, key: Tensor, value: Tensor) -> None:
            store_prompts(self.caches[index][:, :, :, :length].detach(), key, value, self.prompt_indices)

        length, token_ids = self.prompt_length, self.prompts.flatten()
        states = self.model.compute_states(token_ids, self.prompt_sequences, self.uses_cudnn, store_layer)
        self.token_ids[:, :length] = self.prompts[self.prompt_indices]
        self.cursor.position.fill_(length - 1)
        last_indices = (self.prompt_indices + 1) * length - 1
        self.compiled_append_token(states[0][last_indices], states[1][last_indices])

    def decode_tokens(self, live_row_count: int) -> None:
        for _ in range(self.tokens_per_graph):
            residual, delta = self.embedded, self.zero_delta
            for weights, cache in zip(self.model.layers, self.caches, strict=True):
                residual, qkv = self.projections.project_qkv(self.model.shape, weights, residual, delta)
                attended = self.attend(weights, qkv, cache, live_row_count)
                residual, delta = self.projections.project_outputs(self.model.shape, weights, residual, attended)
            self.compiled_append_token(residual, delta)

    @torch.no_grad()
    def generate_sequences(self, prompts: Tensor) -> Tensor:
        self.prompts.copy_(prompts)
        self.replay_prefill()
        for count in self.live_row_counts:
            self.decode_graphs[count]()
        return self.token_ids[self.inverse_order]

    @torch.no_grad()
    def measure_variant(self, variant: Variant, prompts: Tensor) -> JsonObject:
        """Times one graph at the middle of the completion, and checks it at the start."""
        self.set_variant(variant)
        graph = self.decode_graphs[self.live_row_counts[0]]
        middle = self.prompt_length + len(self.live_row_counts) // 2 * self.tokens_per_graph
        seconds = graph.measure_seconds(lambda: self.cursor.move_to(torch.full_like(self.cursor.position, middle)))
        self.prompts.copy_(prompts)
        # Uncompiled, so that a compilation job compiles only its variant.
        with torch.compiler.set_stance("force_eager"):
            self.prefill_cache()
        graph()
        return {"seconds": seconds / self.tokens_per_graph, "cache_error": self.check_cache()}

    @torch.no_grad()
    def check_cache(self) -> float:
        """Returns the relative error of the last layer's decoded entries, against an uncompiled forward pass."""
        row_count, length = len(self.token_ids), int(self.cursor.position)
        entries: dict[str, Tensor] = {}
        with torch.compiler.set_stance("force_eager"):
            self.model.compute_states(
                self.token_ids[:, :length].flatten(),
                Sequences([length] * row_count, self.device),
                False,
                lambda _, key, value: entries.update(key=key, value=value),
            )
        positions = torch.arange(length, device=self.device)
        is_decoded = (positions >= self.prompt_length) & (positions + 1 < self.row_ends[:, None])
        caches = (self.caches[-1][:, :, :, :length], arrange_as_cache(entries["key"], entries["value"], row_count))
        actual, expected = (cache.transpose(2, 3)[:, is_decoded].float() for cache in caches)
        error, limit = float((actual - expected).norm() / expected.norm()), MAX_CACHE_ERRORS[caches[0].dtype]
        if not error <= limit:
            raise ArithmeticError(f"the cache has a relative error of {error}, expected at most {limit}")
        return error
