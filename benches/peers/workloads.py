"""The `workload` object of a `retort bench --json` report, from which each peer takes its sizes."""

from typing import Any

JsonObject = dict[str, Any]


def get_job_name(workload: JsonObject) -> str:
    """Returns opd, rlcd, supervised or kernels."""
    name = str(workload["name"]).partition("-")[0]
    return "supervised" if name in ("pretrain", "sft", "dpo", "zoo") else name


def get_completion_lengths(workload: JsonObject) -> list[int]:
    """Returns one length for each row. The generations of a prompt are consecutive rows."""
    return list(workload["completion_lengths"])


def get_generation_count(workload: JsonObject) -> int:
    return int(workload["generation_count"])


def get_family(kernel_case: str) -> str:
    return kernel_case.partition("/")[0]
