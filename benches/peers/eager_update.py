"""The update of the eager peers."""

import torch
from measurement import MAX_GRADIENT_NORM, Metrics
from torch import Tensor, nn


def update_weights(model: nn.Module, optimizer: torch.optim.Optimizer, metrics: dict[str, Tensor]) -> Metrics:
    """Takes one step on the accumulated gradient, and returns `metrics` with the gradient's norm."""
    gradient_norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return {name: value.item() for name, value in (metrics | {"gradient_norm": gradient_norm}).items()}
