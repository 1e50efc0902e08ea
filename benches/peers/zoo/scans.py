"""The linear attentions and the state-space mixers."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule
from workloads import JsonObject

from zoo.layers import Attention, CausalConvolution, Projection, create_norm, rotate_heads

CHUNK_SIZE = 64


def scan_chunks(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor) -> Tensor:
    """Each tensor is [row, position, head, channel]. `log_decay` has one channel, or one for each of the key."""
    parts = (each.transpose(1, 2).float().split(CHUNK_SIZE, 2) for each in (query, key, value, log_decay))
    state, outputs = None, []
    for queries, keys, values, log_decays in zip(*parts, strict=True):
        sums = log_decays.cumsum(2)
        decayed_queries = queries * sums.exp()
        if sums.shape[3] == 1:
            scores = queries @ keys.mT * (sums - sums.mT).clamp(max=0).exp()
        else:
            scores = decayed_queries @ (keys * (-sums).exp()).mT
        output, update = scores.tril() @ values, (keys * (sums[:, :, -1:] - sums).exp()).mT @ values
        outputs.append(output if state is None else output + decayed_queries @ state)
        state = update if state is None else update + sums[:, :, -1:].exp().mT * state
    return torch.cat(outputs, 2).transpose(1, 2)


class LinearAttention(Attention):
    def __init__(self, config: JsonObject, kind: str) -> None:
        super().__init__(config)
        size, self.kind = config["hidden_size"], kind
        self.out_norm = create_norm(config, size // self.head_count)
        if kind == "deltanet":
            self.beta_proj = nn.Linear(size, self.head_count)
        else:
            self.g_proj = Projection(size, size)
        if kind == "gla":
            self.out_gate = Projection(size, size)

    def forward(self, rows: Tensor) -> Tensor:
        query, key, value = self.project_heads(rows)
        if self.kind == "deltanet":
            beta = self.beta_proj(rows).sigmoid()
            inputs = (functional.silu(query), functional.silu(key), value, torch.zeros_like(beta), beta)
            heads = torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]
            return self.o_proj(self.out_norm(heads).flatten(2))
        if self.kind == "gla":
            log_decay, gate = functional.logsigmoid(self.g_proj(rows)).view_as(key) / 16, self.out_gate(rows)
        else:
            query, key, gate = rotate_heads(query, self.theta), rotate_heads(key, self.theta), self.g_proj(rows)
            rates = 2.0 ** (-5 - torch.arange(self.head_count, device=rows.device))
            log_decay = (-rates).log1p()[:, None].expand(1, rows.shape[1], -1, 1)
        heads = scan_chunks(query / math.sqrt(query.shape[3]), key, value, log_decay)
        return self.o_proj(self.out_norm(heads).flatten(2) * functional.silu(gate))


class Mamba(nn.Module):
    def __init__(self, config: JsonObject, state_size: int) -> None:
        super().__init__()
        size, width = config["hidden_size"], 2 * config["hidden_size"]
        self.sizes = [math.ceil(size / 16), state_size, state_size]
        self.in_proj, self.out_proj = Projection(size, 2 * width), Projection(width, size)
        self.conv1d = CausalConvolution(width, 4)
        self.x_proj, self.dt_proj = Projection(width, sum(self.sizes)), nn.Linear(self.sizes[0], width)
        self.A_log, self.D = nn.Parameter(torch.zeros(width, state_size)), nn.Parameter(torch.ones(width))

    def forward(self, rows: Tensor) -> Tensor:
        inputs, gate = self.in_proj(rows).chunk(2, -1)
        inputs = functional.silu(self.conv1d(inputs))
        ranks, keys, queries = self.x_proj(inputs).split(self.sizes, -1)
        time_steps, rates = functional.softplus(self.dt_proj(ranks)), -self.A_log.exp()
        state, outputs = rows.new_zeros(()), []
        steps = (each.unbind(1) for each in (time_steps, time_steps * inputs, keys, queries))
        for time_step, value, key, query in zip(*steps, strict=True):
            state = (time_step[..., None] * rates).exp() * state + value[..., None] * key[:, None]
            outputs.append((state @ query[..., None])[..., 0])
        return self.out_proj((torch.stack(outputs, 1) + self.D * inputs) * functional.silu(gate))


class Mamba2(nn.Module):
    def __init__(self, config: JsonObject) -> None:
        super().__init__()
        size, width, state_size = config["hidden_size"], 2 * config["hidden_size"], 16
        self.sizes, head_count = [width, state_size, state_size], width // 64
        self.in_proj, self.out_proj = Projection(size, width + sum(self.sizes) + head_count), Projection(width, size)
        self.conv1d, self.norm = CausalConvolution(sum(self.sizes), 4), create_norm(config, width)
        self.dt_bias, self.A_log, self.D = (nn.Parameter(torch.zeros(head_count)) for _ in range(3))

    def forward(self, rows: Tensor) -> Tensor:
        gate, mixed, ranks = self.in_proj(rows).split([self.sizes[0], sum(self.sizes), len(self.D)], -1)
        inputs, key, query = functional.silu(self.conv1d(mixed)).split(self.sizes, -1)
        inputs, time_steps = (
            inputs.unflatten(2, (len(self.D), -1)),
            functional.softplus(ranks + self.dt_bias)[..., None],
        )
        heads = scan_chunks(
            query[:, :, None], key[:, :, None], time_steps * inputs, -time_steps * self.A_log.exp()[:, None]
        )
        return self.out_proj(self.norm((heads + self.D[:, None] * inputs).flatten(2) * functional.silu(gate)))
