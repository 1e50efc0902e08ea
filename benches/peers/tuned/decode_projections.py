"""The products of a layer for one new token of each row."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tuned.compilation import compile_function
from tuned.decoder import Shape, project_outputs, project_qkv
from tuned.layers import Weights
from tuned.variants import Method


def multiply_rows(rows: Tensor, weight: Tensor) -> Tensor:
    """A product written as a reduction, so that Inductor fuses the operations before and after it."""
    return (rows[:, None].float() * weight).sum(-1)


def project_normed(rows: Tensor, *, gain: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    mean_square = rows[:, None].float().square().expand(-1, len(weight), -1).mean(-1)
    return multiply_rows(rows.float() * gain, weight) * torch.rsqrt(mean_square + epsilon)


def project_gated(rows: Tensor, *, gain: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    gate, up = (project_normed(rows, gain=gain, weight=half, epsilon=epsilon) for half in weight.chunk(2))
    return functional.silu(gate) * up


def add_projection(residual: Tensor, rows: Tensor, *, weight: Tensor) -> Tensor:
    return residual + multiply_rows(rows, weight)


def map_rows(function: Callable[..., Tensor], unrolls: bool, *inputs: Tensor, **constants: Tensor | float) -> Tensor:
    """If it `unrolls`, each row is a separate reduction, and the fused kernel loads each weight once for all rows."""
    groups = list(zip(*(tensor.split(1) for tensor in inputs), strict=True)) if unrolls else [inputs]
    return torch.cat([function(*group, **constants).to(inputs[0].dtype) for group in groups])


class GemmProjections:
    def __init__(self, method: Method) -> None:
        self.project_qkv = compile_function(project_qkv, method.get_options())
        self.project_outputs = compile_function(project_outputs, method.get_options())


class ReductionProjections:
    """Compiles each product alone, or Inductor would repeat it inside the next one. Every delta is zero."""

    def __init__(self, method: Method, zero_delta: Tensor) -> None:
        self.map_rows, self.unrolls = compile_function(map_rows, method.get_options()), method.algorithm == "unrolled"
        self.zero_delta = zero_delta

    def project_qkv(self, shape: Shape, weights: Weights, residual: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
        constants = {"gain": weights["attention_norm"], "weight": weights["qkv"], "epsilon": shape.epsilon}
        return residual, self.map_rows(project_normed, self.unrolls, residual, **constants)

    def project_outputs(
        self, shape: Shape, weights: Weights, residual: Tensor, attended: Tensor
    ) -> tuple[Tensor, Tensor]:
        residual = self.map_rows(add_projection, self.unrolls, residual, attended, weight=weights["output"])
        constants = {"gain": weights["mlp_norm"], "weight": weights["gate_up"], "epsilon": shape.epsilon}
        activations = self.map_rows(project_gated, self.unrolls, residual, **constants)
        residual = self.map_rows(add_projection, self.unrolls, residual, activations, weight=weights["down"])
        return residual, self.zero_delta


def create_projections(method: Method, zero_delta: Tensor) -> GemmProjections | ReductionProjections:
    return GemmProjections(method) if method.algorithm == "gemm" else ReductionProjections(method, zero_delta)
