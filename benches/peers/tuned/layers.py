"""What the decoder and the encoder share.

Layers exchange (residual, delta), so that the last addition of a layer fuses with the first norm of the next.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from measurement import Settings
from safetensors.torch import load_file
from torch import Tensor

Weights = dict[str, Tensor]
# Takes a tensor's name in the checkpoint, and its shape.
ReadTensor = Callable[[str, tuple[int, ...]], Tensor]
# Cosines and signed sines, each [position, 1, head_dim].
Rope = tuple[Tensor, Tensor]


def open_weights(directory: Path | None, settings: Settings) -> ReadTensor:
    """Without a `directory`, the weights are random."""
    if directory:
        tensors = load_file(directory / "model.safetensors")
        return lambda name, shape: tensors[name].view(shape).to(settings.device, settings.dtype)

    def create_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.ones(shape, device=settings.device, dtype=settings.dtype)
        return tensor if len(shape) == 1 and name.endswith("weight") else tensor.normal_(std=0.02)

    return create_tensor


def create_rope(positions: Tensor, head_dim: int, theta: float) -> Rope:
    frequencies = theta ** (-torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    angles = positions[:, None, None] * frequencies
    cosines, sines = angles.cos(), angles.sin()
    return torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)


def apply_rope(heads: Tensor, rope: Rope) -> Tensor:
    swapped_halves = heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return (heads * rope[0] + swapped_halves * rope[1]).to(heads.dtype)


def add_residual(residual: Tensor, delta: Tensor) -> Tensor:
    """Adds in float32, or Inductor would fold the addition into an `addmm`, which copies `residual` first."""
    return (residual.float() + delta.float()).to(residual.dtype)


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Gathers in float32, where the backward pass has atomic additions on every GPU."""
    return rows.float()[indices].to(rows.dtype)
