"""Compilation and CUDA graphs."""

import statistics
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import torch
import torch._inductor.config
from measurement import measure_seconds

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

TIMING_COUNT = 5


def set_up_device(device: torch.device) -> None:
    """On the CPU, which only checks the arithmetic, nothing is compiled."""
    # A function is compiled again for each model and variant.
    torch._dynamo.config.recompile_limit = 256
    # Compilation jobs share the GPU, so their timings must not choose the measured run's launch configurations.
    torch._inductor.config.autotune_local_cache = False
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # The default stream cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())
    else:
        torch.compiler.set_stance("force_eager")


def compile_function(
    function: Callable[Parameters, Result], options: dict[str, bool] | None = None
) -> Callable[Parameters, Result]:
    return cast(Callable[Parameters, Result], torch.compile(function, fullgraph=True, dynamic=False, options=options))


class GraphedFunction:
    """Runs `function` and then captures it on the first call, and replays the graph on later calls.

    `function` must read its inputs from preallocated tensors, and write its results to them.
    """

    def __init__(self, function: Callable[[], None], device: torch.device, is_capturable: bool = True) -> None:
        self.function, self.device, self.is_capturable = function, device, is_capturable
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self.graph is not None:
            self.graph.replay()
            return
        self.function()
        if self.device.type == "cuda" and self.is_capturable:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                self.function()
            self.graph = graph

    def measure_seconds(self, prepare_inputs: Callable[[], None] = lambda: None) -> float:
        """Returns the median time of a call after the first."""
        durations = []
        for _ in range(1 + TIMING_COUNT):
            prepare_inputs()
            durations.append(measure_seconds(self, self.device))
        return statistics.median(durations[1:])
