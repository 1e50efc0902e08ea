"""ModernBERT with Laya's two-layer head, on packed items. The last head layer runs at the markers only."""

import torch
from rlcd_steps import QUESTION_TYPE_COUNT
from torch import Tensor
from torch.nn import functional
from workloads import JsonObject

from tuned.attention import Sequences, attend_with_flash
from tuned.compilation import compile_function
from tuned.layers import ReadTensor, Rope, Weights, add_residual, apply_rope, create_rope, gather_rows

HEAD_DIM = 64
# The one-hot product of the type embedding has an inner size that tensor cores accept.
PADDED_TYPE_COUNT = 8


def apply_layer_norm(hidden: Tensor, weights: Weights, name: str) -> Tensor:
    return functional.layer_norm(hidden, hidden.shape[-1:], weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def apply_linear(hidden: Tensor, weights: Weights, name: str) -> Tensor:
    return functional.linear(hidden, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def split_heads(projected: Tensor, part_count: int) -> tuple[Tensor, ...]:
    return tuple(projected.unflatten(1, (part_count, -1, HEAD_DIM)).unbind(1))


def apply_geglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return functional.gelu(gate) * up


@compile_function
def start_layer(weights: Weights, residual: Tensor, delta: Tensor | None, rope: Rope) -> tuple[Tensor, ...]:
    """Returns the residual, query, key and value. In layer 0, `delta` is None and `attn_norm` is the embedding's."""
    if delta is None:
        residual = normed = apply_layer_norm(residual, weights, "attn_norm")
    else:
        residual = residual + delta
        normed = apply_layer_norm(residual, weights, "attn_norm")
    query, key, value = split_heads(apply_linear(normed, weights, "attn.Wqkv"), 3)
    return residual, apply_rope(query, rope), apply_rope(key, rope), value


@compile_function
def finish_layer(weights: Weights, residual: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
    residual = add_residual(residual, apply_linear(attended, weights, "attn.Wo"))
    gate_up = apply_linear(apply_layer_norm(residual, weights, "mlp_norm"), weights, "mlp.Wi")
    return residual, apply_linear(apply_geglu(gate_up), weights, "mlp.Wo")


def finish_head_layer(weights: Weights, hidden: Tensor, attended: Tensor, dropout: float) -> Tensor:
    hidden = hidden + functional.dropout(apply_linear(attended, weights, "self_attn.out_proj"), dropout)
    activations = functional.relu(apply_linear(apply_layer_norm(hidden, weights, "norm2"), weights, "linear1"))
    delta = apply_linear(functional.dropout(activations, dropout), weights, "linear2")
    return hidden + functional.dropout(delta, dropout)


@compile_function
def start_head(shared: Weights, first: Weights, residual: Tensor, delta: Tensor, types: Tensor) -> tuple[Tensor, ...]:
    # A one-hot product avoids atomic additions into three rows in the backward pass.
    type_rows = functional.pad(shared["type_emb.weight"], (0, 0, 0, PADDED_TYPE_COUNT - QUESTION_TYPE_COUNT))
    one_hot = (types[:, None] == torch.arange(PADDED_TYPE_COUNT, device=types.device)).to(residual.dtype)
    hidden = add_residual(apply_layer_norm(residual + delta, shared, "encoder.final_norm"), one_hot @ type_rows)
    return hidden, *split_heads(apply_linear(apply_layer_norm(hidden, first, "norm1"), first, "self_attn.in_proj"), 3)


@compile_function
def start_last_layer(
    first: Weights, last: Weights, hidden: Tensor, attended: Tensor, marker_indices: Tensor, dropout: float
) -> tuple[Tensor, ...]:
    """Finishes the first head layer. Returns the markers' rows and queries, and every token's keys and values."""
    hidden = finish_head_layer(first, hidden, attended, dropout)
    markers, sizes = gather_rows(hidden, marker_indices), [hidden.shape[1], 2 * hidden.shape[1]]
    weights, biases = last["self_attn.in_proj.weight"].split(sizes), last["self_attn.in_proj.bias"].split(sizes)
    query = functional.linear(apply_layer_norm(markers, last, "norm1"), weights[0], biases[0])
    key_value = functional.linear(apply_layer_norm(hidden, last, "norm1"), weights[1], biases[1])
    return markers, *split_heads(query, 1), *split_heads(key_value, 2)


@compile_function
def score_markers(shared: Weights, last: Weights, hidden: Tensor, attended: Tensor, dropout: float) -> Tensor:
    hidden = apply_layer_norm(finish_head_layer(last, hidden, attended, dropout), shared, "scorer.0")
    return apply_linear(functional.gelu(apply_linear(hidden, shared, "scorer.1")), shared, "scorer.3")


def read_modules(read_tensor: ReadTensor, prefix: str, shapes: dict[str, tuple[int, ...]], has_bias: bool) -> Weights:
    def read_parameter(name: str, shape: tuple[int, ...]) -> Tensor:
        checkpoint_name = f"{prefix}{name}".replace("in_proj.", "in_proj_")
        return read_tensor(checkpoint_name.replace("layers.0.attn_norm", "embeddings.norm"), shape)

    parameters = {f"{name}.weight": shape for name, shape in shapes.items()}
    parameters |= {f"{name}.bias": shape[:1] for name, shape in shapes.items() if has_bias}
    return {name: read_parameter(name, shape) for name, shape in parameters.items()}


class PackedLaya:
    def __init__(self, workload: JsonObject, labels: dict[str, Tensor], read_tensor: ReadTensor) -> None:
        self.config = config = workload["model"]
        self.dropout = workload["dropout"]
        width, mlp_size = config["hidden_size"], config["intermediate_size"]
        layer_shapes = {
            "attn_norm": (width,),
            "attn.Wqkv": (3 * width, width),
            "attn.Wo": (width, width),
            "mlp_norm": (width,),
            "mlp.Wi": (2 * mlp_size, width),
            "mlp.Wo": (width, mlp_size),
        }
        head_shapes = {
            "norm1": (width,),
            "self_attn.in_proj": (3 * width, width),
            "self_attn.out_proj": (width, width),
            "norm2": (width,),
            "linear1": (4 * width, width),
            "linear2": (width, 4 * width),
        }
        shared_shapes = {
            "encoder.embeddings.tok_embeddings": (config["vocab_size"], width),
            "encoder.final_norm": (width,),
            "type_emb": (QUESTION_TYPE_COUNT, width),
        }
        scorer_shapes = {"scorer.0": (width,), "scorer.1": (width, width), "scorer.3": (1, width)}
        self.layers = [
            read_modules(read_tensor, f"encoder.layers.{index}.", layer_shapes, False)
            for index in range(config["layer_count"])
        ]
        self.head_layers = [
            read_modules(read_tensor, f"head.layers.{index}.", head_shapes, True)
            for index in range(config["head_layer_count"])
        ]
        self.shared = read_modules(read_tensor, "", shared_shapes, False)
        self.shared |= read_modules(read_tensor, "", scorer_shapes, True)

        marker_positions = labels["marker_positions"]
        item_count, option_count = marker_positions.shape
        self.items = Sequences([item["length"] for item in workload["items"]], marker_positions.device)
        self.markers = Sequences([option_count] * item_count, marker_positions.device)
        self.marker_indices = (marker_positions + self.items.offsets[:-1, None]).flatten()
        self.token_types = labels["question_types"].repeat_interleave(self.items.offsets.diff())
        self.ropes = {
            is_global: create_rope(self.items.positions, HEAD_DIM, config[key])
            for is_global, key in ((True, "global_rope_theta"), (False, "local_rope_theta"))
        }

    def list_parameters(self) -> list[Tensor]:
        return [weight for weights in (self.shared, *self.layers, *self.head_layers) for weight in weights.values()]

    def compute_logits(self, token_ids: Tensor) -> Tensor:
        """Returns [item, option]."""
        config, items, dropout = self.config, self.items, self.dropout
        embedding = self.shared["encoder.embeddings.tok_embeddings.weight"]
        residual, delta = functional.embedding(token_ids, embedding, config["pad_token_id"]), None
        for weights, is_global in zip(self.layers, config["is_layer_global"], strict=True):
            residual, *qkv = start_layer(weights, residual, delta, self.ropes[is_global])
            attended = attend_with_flash(qkv, items, False, -1 if is_global else config["window_radius"])
            residual, delta = finish_layer(weights, residual, attended)

        first, last = self.head_layers
        hidden, *qkv = start_head(self.shared, first, residual, delta, self.token_types)
        attended = attend_with_flash(qkv, items, False, dropout=dropout)
        hidden, *qkv = start_last_layer(first, last, hidden, attended, self.marker_indices, dropout)
        attended = attend_with_flash(qkv, items, False, dropout=dropout, query_sequences=self.markers)
        return score_markers(self.shared, last, hidden, attended, dropout).view(len(items.lengths), -1)
