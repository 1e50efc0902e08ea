"""Times the PyTorch equivalent of each case of `retort bench kernels`, whose sizes it reads from the case's name.

As in retort, calls follow each other with no flush of the L2 cache. They are in a CUDA graph, which hides Python.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from measurement import Settings, get_trial_seconds, read_clock, run_trial
from torch import Tensor
from workloads import JsonObject, get_family

from tuned import product_cases, streaming_cases
from tuned.compilation import GraphedFunction, set_up_device
from tuned.operations import Operation, Operations

CALLS_PER_GRAPH = 10
# PyTorch has no kernel for these. The zoo's workloads compare them as parts of a model.
SCAN_FAMILIES = ("convolution", "token_shift", "selective_scan", "channel_scan", "matrix_scan", "recurrence")

ROWS = r"(?P<row_count>\d+)x(?P<size>\d+)"
PRODUCT = r"(?P<row_count>\d+)x(?P<input_size>\d+)-to-(?P<output_size>\d+)"
HEADS = r"dim(?P<head_dim>\d+)-heads(?P<head_count>\d+)-kv(?P<kv_head_count>\d+)-tokens(?P<token_count>\d+)"
DROPOUT = r"(?P<has_dropout>-dropout)?"
AMPLITUDE = r"-amplitude\w+"

# A group is an argument: a flag if its name starts with is_ or has_, and otherwise a number.
CASES: dict[str, Callable[..., Operations]] = {
    rf"(fill_zero|gather_rows|scatter_add_rows|bias)/{ROWS}": streaming_cases.create_row_operations,
    rf"((?P<is_rms>rms)|layer)_norm(?P<has_bias>_bias)?(?P<has_dropout>_dropout)?/{ROWS}{AMPLITUDE}": (
        streaming_cases.create_norm
    ),
    rf"rope/{HEADS}(?P<has_norm>-norm)?": streaming_cases.create_rope_operations,
    r"head_norm/(?P<row_count>\d+)x(?P<head_count>\d+)x(?P<head_dim>\d+)"
    r"-((?P<is_l2>l2)|shared|(?P<is_separate>separate))": (streaming_cases.create_head_norm),
    rf"(swi|(?P<is_gelu>ge))glu/{ROWS}{AMPLITUDE}": streaming_cases.create_gate,
    rf"activation/(relu|(?P<is_gelu>gelu))-{ROWS}{DROPOUT}": streaming_cases.create_activation,
    r"moe/experts(?P<expert_count>\d+)-top(?P<top_k>\d+)-(?P<token_count>\d+)x(?P<size>\d+)-normalized": (
        streaming_cases.create_routing
    ),
    r"divergence/(?P<row_count>\d+)x(?P<vocab_size>\d+)": streaming_cases.create_divergence,
    r"cross_entropy/(?P<row_count>\d+)x(?P<vocab_size>\d+)": streaming_cases.create_cross_entropy,
    r"decision/(proper|group(?P<group_size>\d+))": streaming_cases.create_decision_loss,
    r"(squared_norm/|optimizer/adamw-(rows\d+-)?)(?P<count>\d+)": streaming_cases.create_update,
    rf"matmul/{PRODUCT}": product_cases.create_matmul,
    rf"heads/{ROWS}-student(?P<student_size>\d+)-teacher(?P<teacher_size>\d+)": product_cases.create_heads,
    rf"grouped_matmul/experts4-{PRODUCT}": product_cases.create_grouped_matmul,
    rf"(attention/|(?P<is_encoder>encoder)_attention/(global|window(?P<window_radius>\d+))-){HEADS}{DROPOUT}"
    r"(?P<has_markers>-queries)?": product_cases.create_attention,
}


def create_operations(case: str, settings: Settings) -> Operations:
    for pattern, create in CASES.items():
        if match := re.fullmatch(pattern, case):
            groups = match.groupdict()
            flags = {name: bool(text) for name, text in groups.items() if name.startswith(("is_", "has_"))}
            return create(
                settings, **flags, **{name: int(text) for name, text in groups.items() if text and name not in flags}
            )
    raise LookupError(f"no pattern matches the case {case}")


def create_call(operation: Operation, function: Callable[..., Any]) -> Callable[[], object]:
    if not operation.is_backward:
        return partial(torch.no_grad()(function), *operation.inputs)
    result = function(*operation.inputs)
    outputs = [result] if isinstance(result, Tensor) else result
    inputs = [tensor for tensor in operation.inputs if isinstance(tensor, Tensor) and tensor.requires_grad]
    gradients = [torch.randn_like(output) for output in outputs]
    return partial(torch.autograd.grad, outputs, inputs, gradients, retain_graph=True)


def measure_implementation(operation: Operation, name: str, device: torch.device) -> JsonObject:
    def repeat_call() -> None:
        for _ in range(call_count):
            call()

    call, call_count = (
        create_call(operation, operation.implementations[name]),
        CALLS_PER_GRAPH if device.type == "cuda" else 1,
    )
    return {"seconds": GraphedFunction(repeat_call, device).measure_seconds() / call_count}


def measure_operation(operation: Operation, ours: JsonObject, device: torch.device) -> JsonObject:
    if operation.flop_count is not None:
        expected = ours["teraflops_per_second"] * ours["microseconds"] * 1e6
        if not math.isclose(operation.flop_count, expected, rel_tol=1e-9):
            raise ValueError(f"flop_count is {operation.flop_count}, expected retort's {expected:.0f}")
    names = [name for name in operation.implementations if name != "compiled" or device.type == "cuda"]
    trials = {name: run_trial(partial(measure_implementation, operation, name, device)) for name in names}
    name = min(trials, key=lambda name: get_trial_seconds(trials[name]))
    return {"implementation": name, **trials[name], "trials": trials}


def measure_case(kernels: list[JsonObject], settings: Settings) -> JsonObject:
    """Returns a result for each operation."""
    case = kernels[0]["case"]
    if get_family(case) in SCAN_FAMILIES:
        return {"skip_reason": "compared by the zoo's workloads"}
    if error := settings.failed_jobs.get(get_family(case)):
        raise RuntimeError(f"compilation failed: {error}")
    operations = create_operations(case, settings)
    return {
        ours["operation"]: measure_operation(operations[ours["operation"]], ours, settings.device) for ours in kernels
    }


def measure_workload(workload: JsonObject, settings: Settings) -> JsonObject:
    set_up_device(settings.device)
    # A backward pass that is repeated must not overwrite what the forward pass saved.
    torch._functorch.config.donated_buffer = False
    results = []
    for _, group in groupby(workload["kernels"], lambda ours: ours["case"]):
        kernels = list(group)
        outcome = run_trial(partial(measure_case, kernels, settings))
        results += [outcome.get(ours["operation"], outcome) for ours in kernels]
    return {"kernels": results}


def run_compilation_job(workload: JsonObject, settings: Settings, job: str) -> None:
    measure_workload({"kernels": [ours for ours in workload["kernels"] if get_family(ours["case"]) == job]}, settings)
    # Raises if a kernel has corrupted the context, so that the timed run skips this family.
    read_clock(settings.device)
