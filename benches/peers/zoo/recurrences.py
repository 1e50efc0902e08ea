"""The mixers of xLSTM and RWKV."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from workloads import JsonObject

from zoo.layers import CausalConvolution, Projection, create_norm


class Xlstm(nn.Module):
    def __init__(self, config: JsonObject) -> None:
        super().__init__()
        size, head_count = config["hidden_size"], config["num_attention_heads"]
        self.conv, self.out_norm = CausalConvolution(size, 4), create_norm(config, size // head_count)
        self.i_proj, self.out_proj = Projection(size, size), Projection(size, size)
        self.f_proj, self.z_proj, self.o_proj = (nn.Linear(size, size) for _ in range(3))
        self.r = nn.Parameter(torch.zeros(4, head_count, size // head_count, size // head_count))

    def forward(self, rows: Tensor) -> Tensor:
        mixed, (_, head_count, head_dim, _) = functional.silu(self.conv(rows)), self.r.shape
        parts = (self.i_proj(mixed), self.f_proj(mixed), self.z_proj(rows), self.o_proj(rows))
        steps = torch.cat([part.unflatten(2, (head_count, -1)) for part in parts], 3).permute(1, 2, 0, 3).float()
        weights = self.r.permute(1, 3, 0, 2).flatten(2)
        hidden = cell = normalizer = steps.new_zeros(head_count, len(rows), head_dim)
        maximum, outputs = torch.full_like(hidden, -math.inf), []
        for step in steps.unbind():
            input_gate, forget_gate, candidate, output_gate = torch.baddbmm(step, hidden, weights).chunk(4, -1)
            log_forget = functional.logsigmoid(forget_gate) + maximum
            maximum = torch.maximum(log_forget, input_gate).detach()
            forget_weight, input_weight = (log_forget - maximum).exp(), (input_gate - maximum).exp()
            cell = forget_weight * cell + input_weight * candidate.tanh()
            normalizer = forget_weight * normalizer + input_weight
            hidden = output_gate.sigmoid() * cell / normalizer
            outputs.append(hidden)
        return self.out_proj(self.out_norm(torch.stack(outputs).permute(2, 0, 1, 3)).flatten(2))


class ShiftedProjections(nn.Module):
    def __init__(self, size: int, output_sizes: dict[str, int]) -> None:
        super().__init__()
        self.names = list(output_sizes)
        for name, output_size in output_sizes.items():
            self.add_module(name, Projection(size, output_size))
            self.register_parameter(f"time_mix_{name}", nn.Parameter(torch.rand(1, 1, size)))

    def project(self, rows: Tensor) -> list[Tensor]:
        previous = functional.pad(rows, (0, 0, 1, -1))
        return [getattr(self, name)(previous.lerp(rows, getattr(self, f"time_mix_{name}"))) for name in self.names]


class RwkvAttention(ShiftedProjections):
    def __init__(self, size: int) -> None:
        super().__init__(size, dict.fromkeys(("key", "value", "receptance"), size))
        self.output = Projection(size, size)
        self.time_decay, self.time_first = nn.Parameter(torch.zeros(size)), nn.Parameter(torch.zeros(size))

    def forward(self, rows: Tensor) -> Tensor:
        keys, values, receptance = self.project(rows)
        # The state is the weighted mean of the earlier values, and the logarithm of their total weight.
        mean, log_weight = torch.zeros_like(rows[:, 0]), torch.full_like(rows[:, 0], -1e30)
        rate, outputs = self.time_decay.exp(), []
        for key, value in zip(keys.float().unbind(1), values.float().unbind(1), strict=True):
            outputs.append(mean.lerp(value, (key + self.time_first - log_weight).sigmoid()))
            log_weight = torch.logaddexp(log_weight - rate, key)
            mean = mean.lerp(value, (key - log_weight).exp())
        return self.output(receptance.sigmoid() * torch.stack(outputs, 1))


class RwkvFeedForward(ShiftedProjections):
    def __init__(self, size: int, width: int) -> None:
        super().__init__(size, {"key": width, "receptance": size})
        self.value = Projection(width, size)

    def forward(self, rows: Tensor) -> Tensor:
        key, receptance = self.project(rows)
        return receptance.sigmoid() * self.value(key.relu().square())
