"""The structure that the architectures share: an embedding, residual branches, a norm and a head."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from workloads import JsonObject

from zoo.layers import Attention, CausalConvolution, Experts, Mlp, Projection, create_norm
from zoo.recurrences import RwkvAttention, RwkvFeedForward, Xlstm
from zoo.scans import LinearAttention, Mamba, Mamba2

LINEAR_ATTENTION_NAMES = {"retnet": "retention", "gla": "linear_attention", "deltanet": "delta_attention"}
# Of the embedding, the layers, the final norm and the head.
MAMBA_NAMES = ("backbone.embeddings", "backbone.layers", "backbone.norm_f", "lm_head")
NAMES = {"mamba": MAMBA_NAMES, "mamba2": MAMBA_NAMES, "rwkv": ("rwkv.embeddings", "rwkv.blocks", "rwkv.ln_out", "head")}
DEFAULT_NAMES = ("embed_tokens", "layers", "norm", "lm_head")


class GatedConvolution(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.pointwise_in, self.pointwise_out = nn.Conv1d(size, 4 * size, 1), nn.Conv1d(2 * size, size, 1)
        self.depthwise = CausalConvolution(2 * size, 4)

    def forward(self, rows: Tensor) -> Tensor:
        values, gates = functional.linear(rows, self.pointwise_in.weight[..., 0], self.pointwise_in.bias).chunk(2, -1)
        gated = functional.silu(self.depthwise(values)) * gates.sigmoid()
        return functional.linear(gated, self.pointwise_out.weight[..., 0], self.pointwise_out.bias)


def list_branches(config: JsonObject, kind: str, index: int) -> Iterator[tuple[str, str, nn.Module]]:
    """Yields the name of each branch's norm, and the branch's own name and module."""
    size = config["hidden_size"]
    if kind == "conv":
        yield "norm", "conv", GatedConvolution(size)
    elif kind == "mixer":
        yield "norm1", "token_conv", CausalConvolution(size, 5)
        yield "norm2", "channel_mlp", nn.Sequential(nn.Linear(size, 2048), nn.GELU(), nn.Linear(2048, size))
    elif kind == "mamba2":
        yield "norm", "mixer", Mamba2(config)
    elif kind == "mamba" or (kind == "hybrid" and index % 2 == 0):
        yield "norm", "mixer", Mamba(config, 16 if kind == "mamba" else 8)
    elif kind == "rwkv":
        yield "ln1", "attention", RwkvAttention(size)
        yield "ln2", "feed_forward", RwkvFeedForward(size, 4 * size)
    elif kind not in ("gru", "lstm"):
        if kind in LINEAR_ATTENTION_NAMES:
            yield "input_layernorm", LINEAR_ATTENTION_NAMES[kind], LinearAttention(config, kind)
        elif kind == "xlstm":
            yield "input_layernorm", "cell", Xlstm(config)
        else:
            yield "input_layernorm", "self_attn", Attention(config)
        mlp = Experts(config, kind == "deepmoe") if kind.endswith("moe") else Mlp(config)
        yield "post_attention_layernorm", "moe" if kind == "moe" else "mlp", mlp


class ZooModel(nn.Module):
    def __init__(self, config: JsonObject) -> None:
        def add_norm(name: str) -> nn.Module:
            return self.add_path(name, nn.LayerNorm(size) if kind == "rwkv" else create_norm(config))

        super().__init__()
        self.kind = kind = config["model_type"].rpartition("_")[2]
        size, layer_count = config["hidden_size"], config["num_hidden_layers"]
        embedding_name, layers_name, norm_name, head_name = NAMES.get(kind, DEFAULT_NAMES)
        embedding = self.add_path(embedding_name, nn.Embedding(config["vocab_size"], size))
        self.stem = [embedding, *([add_norm(f"{layers_name}.0.pre_ln")] if kind == "rwkv" else [])]
        self.branches = [
            (index, add_norm(f"{layers_name}.{index}.{norm}"), self.add_path(f"{layers_name}.{index}.{name}", module))
            for index in range(layer_count)
            for norm, name, module in list_branches(config, kind, index)
        ]
        self.ending = [add_norm(norm_name), self.add_path(head_name, Projection(size, config["vocab_size"]))]
        if config["tie_word_embeddings"]:
            self.ending[1].weight = embedding.weight
        if kind in ("gru", "lstm"):
            self.rnn = (nn.GRU if kind == "gru" else nn.LSTM)(size, size, layer_count, batch_first=True)
        if kind == "hyper":
            self.task_embeddings, self.hyper_out = nn.Embedding(8, 128), nn.Linear(128, 2 * layer_count * size)
            self.hypernet = nn.Sequential(nn.Sequential(nn.Linear(128, 128), nn.SiLU()))

    def add_path(self, path: str, module: nn.Module) -> nn.Module:
        *parent_names, name = path.split(".")
        parent = self
        for parent_name in parent_names:
            if not hasattr(parent, parent_name):
                parent.add_module(parent_name, nn.Module())
            parent = getattr(parent, parent_name)
        parent.add_module(name, module)
        return module

    def forward(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits and the router loss."""
        rows = nn.Sequential(*self.stem)(token_ids)
        if self.kind in ("gru", "lstm"):
            rows = self.rnn(rows)[0]
        if self.kind == "hyper":
            modulations = self.hyper_out(self.hypernet(self.task_embeddings.weight[0])).view(-1, 2, rows.shape[2])
        for index, norm, branch in self.branches:
            normed = norm(rows)
            if self.kind == "hyper":
                normed = torch.addcmul(modulations[index, 1], normed, 1 + modulations[index, 0])
            rows = rows + branch(normed)
        losses = (branch.loss for _, _, branch in self.branches if isinstance(branch, Experts))
        return nn.Sequential(*self.ending)(rows), sum(losses, rows.new_zeros(()))
