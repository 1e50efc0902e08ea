"""What the peers share: the update, the clock and the report."""

import statistics
import time
from typing import Any

import torch
import transformers
from torch import Tensor, nn

JsonObject = dict[str, Any]

MAX_GRADIENT_NORM = 1.0


def update_weights(model: nn.Module, optimizer: torch.optim.Optimizer, metrics: dict[str, Tensor]) -> dict[str, float]:
    """Takes one step on `metrics["loss"]`, and returns the metrics with the gradient's norm."""
    metrics["loss"].backward()
    metrics["gradient_norm"] = nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return {name: value.item() for name, value in metrics.items()}


def read_clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def create_report(steps: list[dict[str, float]], warmup_step_count: int, device: torch.device) -> JsonObject:
    """Returns the median of each time after the warm-up, under the keys of retort's report."""
    medians = {
        "step_seconds" if key == "seconds" else key: statistics.median(step[key] for step in steps[warmup_step_count:])
        for key in steps[0]
        if key.endswith("seconds")
    }
    return {
        "torch_version": torch.__version__,
        "transformers_version": transformers.__version__,
        **medians,
        "peak_bytes": torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None,
        "warmup_step_count": warmup_step_count,
        "steps": steps,
    }
