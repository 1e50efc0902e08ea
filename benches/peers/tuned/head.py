"""The output head and a loss on its logits, in chunks of rows."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

# Takes a chunk's logits, rows and row weights, and returns its metrics and the gradient of the logits.
DifferentiateLogits = Callable[[Tensor, slice, Tensor], tuple[Tensor, Tensor]]


@torch.no_grad()
def differentiate_head(
    hidden: Tensor, head: Tensor, chunk_weights: Tensor, differentiate_logits: DifferentiateLogits
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the metrics and the gradients of `hidden` and `head`. `chunk_weights` is [chunk, row]."""
    hidden_gradient, head_gradient = torch.empty_like(hidden), torch.empty_like(head)
    chunk_size, chunk_metrics = chunk_weights.shape[1], []
    for index, row_weights in enumerate(chunk_weights):
        rows = slice(index * chunk_size, (index + 1) * chunk_size)
        metrics, gradient = differentiate_logits(functional.linear(hidden[rows], head), rows, row_weights.clone())
        torch.mm(gradient, head, out=hidden_gradient[rows])
        head_gradient.addmm_(gradient.T, hidden[rows], beta=1 if index else 0)
        chunk_metrics.append(metrics)
        del gradient
    return torch.stack(chunk_metrics).sum(0), hidden_gradient, head_gradient
