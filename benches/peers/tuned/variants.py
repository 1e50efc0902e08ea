"""The ways to decode a token, among which the tuned peer selects by timing. This module does not import torch."""

import math
from dataclasses import dataclass

from workloads import JsonObject, get_completion_lengths, get_family, get_job_name

DEPENDENT_LAUNCH = {"triton.enable_pdl": True}
# `combo_kernels` merges the query kernel with the key and value kernel.
MERGED = DEPENDENT_LAUNCH | {"combo_kernels": True}
DESCENT = DEPENDENT_LAUNCH | {"coordinate_descent_tuning": True}


@dataclass(frozen=True)
class Method:
    """Beyond `max_row_count` or `max_length`, a method repeats too much work to be worth compiling."""

    algorithm: str
    inductor_options: dict[str, bool]
    max_row_count: float = math.inf
    max_length: float = math.inf

    def get_options(self) -> dict[str, bool]:
        # A split reduction is a second kernel, which costs more than it saves at these sizes.
        return {"split_reductions": False, "assert_indirect_indexing": False} | self.inductor_options


# The parts of a layer are compiled apart, so each is selected on its own. The first method of each is the default.
METHODS = {
    "projection": {
        "cublas": Method("gemm", {}),
        "cublas-descent": Method("gemm", DESCENT),
        "autotuned": Method("gemm", DEPENDENT_LAUNCH | {"max_autotune_gemm": True}),
        "reduction": Method("reduction", DESCENT, max_row_count=8),
        "unrolled": Method("unrolled", DESCENT, max_row_count=4),
    },
    # All but FlashAttention read the whole static cache.
    "attention": {
        "flash": Method("flash", {}),
        "flash-merged": Method("flash", MERGED),
        "cudnn": Method("cudnn", MERGED, max_length=1024),
        "reduction": Method("reduction", MERGED | DESCENT, max_row_count=8, max_length=1024),
        "fused-reduction": Method("fused-reduction", MERGED | DESCENT, max_row_count=4, max_length=1024),
    },
}

# The name of a method for each part.
Variant = dict[str, str]
DEFAULT_VARIANT: Variant = {part: next(iter(methods)) for part, methods in METHODS.items()}


def list_alternatives(workload: JsonObject) -> dict[str, Variant]:
    """Returns each change to `DEFAULT_VARIANT` that suits `workload`, under the name of its compilation job."""
    row_count = len(get_completion_lengths(workload))
    length = workload["prompt_length"] + workload["completion_length"]
    return {
        f"{part}={name}": {part: name}
        for part, methods in METHODS.items()
        for name, method in methods.items()
        if name != DEFAULT_VARIANT[part] and row_count <= method.max_row_count and length <= method.max_length
    }


def list_compilation_jobs(workload: JsonObject) -> list[str]:
    """Each job can run in a process of its own, to fill Inductor's cache."""
    if get_job_name(workload) == "kernels":
        return list(dict.fromkeys(get_family(kernel["case"]) for kernel in workload["kernels"]))
    if get_job_name(workload) != "opd":
        return ["training"]
    # That method's choice of products is part of the cached graph, so it is made on an idle GPU.
    return ["training", "rollout", *(job for job in list_alternatives(workload) if job != "projection=autotuned")]
