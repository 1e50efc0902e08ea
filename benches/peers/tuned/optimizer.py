"""Compiled AdamW over flat float32 master weights, with a flat copy in the compute dtype."""

import math
from collections.abc import Sequence

import torch
from measurement import MAX_GRADIENT_NORM
from torch import Tensor

BETA1, BETA2, EPSILON, WEIGHT_DECAY = 0.9, 0.999, 1e-8, 0.01
# Buffers are [row, ROW_SIZE] with a dynamic row count, so one vectorized compilation serves any model.
ROW_SIZE = 4096


def compute_squared_norm(gradient: Tensor) -> Tensor:
    return gradient.float().square().sum(1).sum()


def apply_adamw(
    master: Tensor, operands: Tensor, moments: tuple[Tensor, Tensor], gradient: Tensor, coefficients: Tensor
) -> None:
    """Clips, updates and refreshes `operands` in one pass."""
    clip_factor, decay_factor, step_size, second_moment_correction = coefficients.unbind()
    clipped = gradient.float() * clip_factor
    first_moment = BETA1 * moments[0] + (1 - BETA1) * clipped
    second_moment = BETA2 * moments[1] + (1 - BETA2) * clipped.square()
    denominator = (second_moment * second_moment_correction).sqrt() + EPSILON
    updated = master * decay_factor - step_size * first_moment / denominator
    moments[0].copy_(first_moment)
    moments[1].copy_(second_moment)
    master.copy_(updated)
    operands.copy_(updated)


class FlatAdamW:
    """Rebinds `parameters` to views of one buffer. The step count is on the device, so that a graph can replay."""

    def __init__(self, parameters: Sequence[Tensor], learning_rate: float) -> None:
        def create_views(buffer: Tensor) -> list[Tensor]:
            pairs = zip(parameters, buffer.split(row_counts), strict=True)
            return [rows.flatten()[: parameter.numel()].view(parameter.shape) for parameter, rows in pairs]

        row_counts = [math.ceil(parameter.numel() / ROW_SIZE) for parameter in parameters]
        self.parameters = parameters
        self.operands = parameters[0].new_zeros(sum(row_counts), ROW_SIZE)
        self.gradient = torch.zeros_like(self.operands)
        self.gradient_views = create_views(self.gradient)
        for parameter, view in zip(parameters, create_views(self.operands), strict=True):
            parameter.data = view.copy_(parameter)
            parameter.requires_grad_()
        self.master = self.operands.to(torch.float32, copy=True)
        self.moments = (torch.zeros_like(self.master), torch.zeros_like(self.master))
        for buffer in (self.master, self.operands, self.gradient, *self.moments):
            torch._dynamo.maybe_mark_dynamic(buffer, 0)
        self.step_count, self.gradient_norm = self.master.new_zeros(()), self.master.new_zeros(())
        self.learning_rate = self.master.new_full((), learning_rate)
        self.compute_squared_norm = torch.compile(compute_squared_norm, fullgraph=True)
        self.apply_adamw = torch.compile(apply_adamw, fullgraph=True)

    def backpropagate(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor] | None, accumulates: bool) -> None:
        store = torch._foreach_add_ if accumulates else torch._foreach_copy_
        store(self.gradient_views, torch.autograd.grad(outputs, self.parameters, gradients))

    @torch.no_grad()
    def update_weights(self) -> None:
        self.step_count += 1
        torch.sqrt(self.compute_squared_norm(self.gradient), out=self.gradient_norm)
        coefficients = [
            (MAX_GRADIENT_NORM / (self.gradient_norm + 1e-6)).clamp(max=1.0),
            1 - self.learning_rate * WEIGHT_DECAY,
            self.learning_rate / (1 - (self.step_count * math.log(BETA1)).exp()),
            1 / (1 - (self.step_count * math.log(BETA2)).exp()),
        ]
        self.apply_adamw(self.master, self.operands, self.moments, self.gradient, torch.stack(coefficients))
