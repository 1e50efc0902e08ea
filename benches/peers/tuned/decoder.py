"""A Llama, Qwen2, Qwen3 or top-1 Qwen3-MoE decoder with fused QKV and gate/up projections."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from workloads import JsonObject

from tuned.attention import Sequences, attend_with_cudnn, attend_with_flash
from tuned.compilation import compile_function
from tuned.layers import ReadTensor, Rope, Weights, add_residual, apply_rope, create_rope, gather_rows


@dataclass(frozen=True)
class Shape:
    head_count: int
    kv_head_count: int
    head_dim: int
    epsilon: float


def apply_rms_norm(hidden: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    widened = hidden.float()
    return (widened * torch.rsqrt(widened.square().mean(-1, keepdim=True) + epsilon) * gain).to(hidden.dtype)


def encode_positions(heads: Tensor, gain: Tensor | None, rope: Rope, epsilon: float) -> Tensor:
    """Applies the query or key norm, if `gain` is given, and then RoPE."""
    return apply_rope(heads if gain is None else apply_rms_norm(heads, gain, epsilon), rope)


def apply_swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def apply_mlp(weights: Weights, rows: Tensor) -> Tensor:
    if "router" not in weights:
        return functional.linear(apply_swiglu(functional.linear(rows, weights["gate_up"])), weights["down"])
    # A normalized top-1 routing weight is exactly 1.
    expert_ids = functional.linear(rows, weights["router"]).argmax(-1).int()
    order = expert_ids.argsort()
    experts = torch.arange(len(weights["router"]), device=rows.device)
    ends = (expert_ids <= experts[:, None]).sum(-1, dtype=torch.int32)
    activations = apply_swiglu(functional.grouped_mm(rows[order], weights["gate_up"].mT, offs=ends))
    outputs = functional.grouped_mm(activations, weights["down"].mT, offs=ends)
    return outputs[torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=rows.device))]


def project_qkv(shape: Shape, weights: Weights, residual: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
    residual = residual + delta
    normed = apply_rms_norm(residual, weights["attention_norm"], shape.epsilon)
    return residual, functional.linear(normed, weights["qkv"], weights.get("qkv_bias"))


def project_outputs(shape: Shape, weights: Weights, residual: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
    residual = add_residual(residual, functional.linear(attended, weights["output"]))
    return residual, apply_mlp(weights, apply_rms_norm(residual, weights["mlp_norm"], shape.epsilon))


@compile_function
def start_layer(shape: Shape, weights: Weights, residual: Tensor, delta: Tensor, rope: Rope) -> tuple[Tensor, ...]:
    """Returns the residual, the query, the key and the value."""
    residual, qkv = project_qkv(shape, weights, residual, delta)
    head_counts = [shape.head_count, shape.kv_head_count, shape.kv_head_count]
    query, key, value = qkv.unflatten(1, (-1, shape.head_dim)).split(head_counts, dim=1)
    query = encode_positions(query, weights.get("query_norm"), rope, shape.epsilon)
    return residual, query, encode_positions(key, weights.get("key_norm"), rope, shape.epsilon), value


finish_layer = compile_function(project_outputs)


@compile_function
def normalize_rows(residual: Tensor, delta: Tensor, indices: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return apply_rms_norm(gather_rows(residual + delta, indices), gain, epsilon)


def read_layer(config: JsonObject, shape: Shape, read_tensor: ReadTensor, prefix: str) -> Weights:
    def read_weight(name: str, *sizes: int) -> Tensor:
        return read_tensor(f"{prefix}.{name}.weight", sizes)

    def read_mlp(name: str, size: int) -> Weights:
        gate_up = torch.cat([read_weight(f"{name}.{part}_proj", size, width) for part in ("gate", "up")])
        return {"gate_up": gate_up, "down": read_weight(f"{name}.down_proj", width, size)}

    width, kv_size = config["hidden_size"], shape.kv_head_count * shape.head_dim
    sizes = {"q": shape.head_count * shape.head_dim, "k": kv_size, "v": kv_size}
    weights = {
        "attention_norm": read_weight("input_layernorm", width),
        "qkv": torch.cat([read_weight(f"self_attn.{part}_proj", size, width) for part, size in sizes.items()]),
        "output": read_weight("self_attn.o_proj", width, sizes["q"]),
        "mlp_norm": read_weight("post_attention_layernorm", width),
    }
    if config["model_type"] == "qwen2":
        biases = [read_tensor(f"{prefix}.self_attn.{part}_proj.bias", (size,)) for part, size in sizes.items()]
        weights["qkv_bias"] = torch.cat(biases)
    if config["model_type"].startswith("qwen3"):
        weights["query_norm"] = read_weight("self_attn.q_norm", shape.head_dim)
        weights["key_norm"] = read_weight("self_attn.k_norm", shape.head_dim)
    if "num_experts" not in config:
        return weights | read_mlp("mlp", config["intermediate_size"])
    expert_count = config["num_experts"]
    experts = [read_mlp(f"mlp.experts.{index}", config["moe_intermediate_size"]) for index in range(expert_count)]
    stacked = {name: torch.stack([expert[name] for expert in experts]) for name in experts[0]}
    return weights | stacked | {"router": read_weight("mlp.gate", expert_count, width)}


class Decoder:
    def __init__(self, config: JsonObject, read_tensor: ReadTensor, max_length: int) -> None:
        keys = ("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps")
        self.shape = Shape(*(config[key] for key in keys))
        self.embedding = read_tensor("model.embed_tokens.weight", (config["vocab_size"], config["hidden_size"]))
        self.untied_head = (
            None if config["tie_word_embeddings"] else read_tensor("lm_head.weight", self.embedding.shape)
        )
        self.final_norm = read_tensor("model.norm.weight", (config["hidden_size"],))
        prefixes = (f"model.layers.{index}" for index in range(config["num_hidden_layers"]))
        self.layers = [read_layer(config, self.shape, read_tensor, prefix) for prefix in prefixes]
        positions = torch.arange(max_length, device=self.embedding.device)
        self.rope = create_rope(positions, self.shape.head_dim, config["rope_parameters"]["rope_theta"])

    def get_head(self) -> Tensor:
        return self.embedding if self.untied_head is None else self.untied_head

    def list_parameters(self) -> list[Tensor]:
        if self.untied_head is not None:
            raise ValueError("tie_word_embeddings is false, which only a teacher may have")
        return [self.embedding, self.final_norm, *(weight for layer in self.layers for weight in layer.values())]

    def detach(self) -> "Decoder":
        """Returns a model that shares this one's memory. `requires_grad` is part of the key of Inductor's cache."""
        model = copy.copy(self)
        model.embedding, model.final_norm = self.embedding.detach(), self.final_norm.detach()
        model.layers = [{name: weight.detach() for name, weight in layer.items()} for layer in self.layers]
        return model

    def compute_states(
        self,
        token_ids: Tensor,
        sequences: Sequences,
        uses_cudnn: bool,
        on_key_value: Callable[[int, Tensor, Tensor], None] = lambda *_: None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the last (residual, delta). `on_key_value` gets each layer's index, keys and values."""
        residual = functional.embedding(token_ids, self.embedding)
        # With the `requires_grad` of later layers' inputs, one compilation serves every layer.
        delta = torch.zeros_like(residual, requires_grad=residual.requires_grad)
        rope = (self.rope[0][sequences.positions], self.rope[1][sequences.positions])
        for index, weights in enumerate(self.layers):
            residual, *qkv = start_layer(self.shape, weights, residual, delta, rope)
            on_key_value(index, qkv[1], qkv[2])
            attended = (
                attend_with_cudnn(qkv, sequences, True) if uses_cudnn else attend_with_flash(qkv, sequences, True)
            )
            residual, delta = finish_layer(self.shape, weights, residual, attended)
        return residual, delta

    def compute_hidden(self, token_ids: Tensor, sequences: Sequences, uses_cudnn: bool, indices: Tensor) -> Tensor:
        """Returns the head's input at the tokens with these `indices`."""
        residual, delta = self.compute_states(token_ids, sequences, uses_cudnn)
        return normalize_rows(residual, delta, indices, self.final_norm, self.shape.epsilon)
