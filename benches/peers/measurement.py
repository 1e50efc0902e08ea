"""What the peers share: the settings, the clock and the report."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from workloads import JsonObject

MAX_GRADIENT_NORM = 1.0

Metrics = dict[str, float]


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    warmup_step_count: int = 0
    step_count: int = 1
    recomputes: bool = False
    # Why each of these compilation jobs failed. The tuned peer skips their variants.
    failed_jobs: dict[str, str] = field(default_factory=dict)


REPLAY_SETTINGS = Settings(torch.device("cpu"), torch.float32, recomputes=True)


def read_clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    start = read_clock(device)
    function()
    return read_clock(device) - start


def measure_matmul_rate(settings: Settings) -> float:
    """Returns the median TFLOP/s of `torch.mm` on a large product."""
    size = 8192 if settings.device.type == "cuda" else 2048
    left, right, output = torch.randn(3, size, size, device=settings.device, dtype=settings.dtype)
    durations = [measure_seconds(lambda: torch.mm(left, right, out=output), settings.device) for _ in range(15)]
    return 2 * size**3 / statistics.median(durations) / 1e12


def run_trial(measure: Callable[[], JsonObject]) -> JsonObject:
    """Returns the result of `measure`, or its `error`."""
    try:
        return measure()
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:2000]}


def get_trial_seconds(trial: JsonObject) -> float:
    return float(trial.get("seconds", "inf"))


def create_report(steps: list[Metrics], settings: Settings) -> JsonObject:
    """Returns the median of each time after the warm-up, under the keys of retort's report."""
    if not all(math.isfinite(value) for step in steps for value in step.values()):
        raise ArithmeticError(f"a metric is not finite: {steps}")
    timed_steps, device = steps[settings.warmup_step_count :], settings.device
    medians = {
        "step_seconds" if key == "seconds" else key: statistics.median(step[key] for step in timed_steps)
        for key in steps[0]
        if key.endswith("seconds")
    }
    return {
        **medians,
        "peak_bytes": torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None,
        "warmup_step_count": settings.warmup_step_count,
        "steps": steps,
    }
