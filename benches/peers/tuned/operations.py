"""How a case of `retort bench kernels` is stated in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from measurement import Settings
from torch import Tensor

from tuned.compilation import compile_function


@dataclass(frozen=True)
class Operation:
    # The fastest one counts.
    implementations: dict[str, Callable[..., Any]]
    inputs: tuple[Any, ...]
    # Times only the gradients of the inputs that require one.
    is_backward: bool = False
    # Must equal retort's, which checks the sizes that the case's name leaves out.
    flop_count: int | None = None


# Under the names that retort gives them.
Operations = dict[str, Operation]


def create_operation(function: Callable[..., Any], *inputs: Any) -> Operation:
    return Operation({"eager": function, "compiled": compile_function(function)}, inputs)


def create_passes(function: Callable[..., Any], *inputs: Any) -> Operations:
    forward = create_operation(function, *inputs)
    return {"forward": forward, "backward": replace(forward, is_backward=True)}


def create_operand(settings: Settings, *shape: int) -> Tensor:
    return torch.randn(shape, device=settings.device, dtype=settings.dtype)


def create_floats(settings: Settings, *shape: int) -> Tensor:
    return torch.randn(shape, device=settings.device)


def find_lengths(token_count: int) -> list[int]:
    """A case's name has only the sum of its sequences' lengths."""
    spread = [[low + index * (high - low) // 47 for index in range(48)] for low, high in ((30, 130), (100, 1024))]
    for lengths in (*spread, [512] * (token_count // 512), [461] * (token_count // 461)):
        if sum(lengths) == token_count:
            return lengths
    raise LookupError(f"no known sequence lengths sum to {token_count}")
