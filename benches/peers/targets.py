"""Prints the figures in a JSON file of `scripts/gpu-check`, each beside its target for one H100 in bfloat16."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from workloads import JsonObject, get_family

MAX_OPD_STEP_MILLISECONDS = 30
PRETRAIN_KILOTOKENS_PER_SECOND = 165
PEER_RATIOS = {
    "opd": {"eager": 25, "tuned": 3},
    **{name: {"tuned": 2} for name in ("opd-wide", "opd-smol", "opd-qwen", "opd-think")},
    **{name: {"eager": 3, "tuned": 2} for name in ("rlcd", "rlcd-long")},
}
# For students of 0.6B parameters and more.
DECODE_BANDWIDTH_PERCENTAGES = {"opd-qwen": 75, "opd-think": 75}
# Of cuBLAS's rate on a large product, over the whole step of an rlcd workload.
GEMM_PERCENTAGE = 55
# 85% of 3.0 TB/s, for operations that move far more than the L2 cache holds.
STREAMING_GIGABYTES_PER_SECOND = 2550
STREAMING_FAMILIES = ("rms_norm", "layer_norm", "rope", "divergence", "optimizer")
MIN_STREAMING_BYTE_COUNT = 100e6
ATTENTION_CASE = "encoder_attention/global-dim64-heads32-kv32-tokens16384"
ATTENTION_TERAFLOPS_PER_SECOND = {"forward": 280, "backward": 200}
HEADS_CASE = "heads/8192x128256-student2048-teacher4096"
MAX_HEADS_MILLISECONDS = 35


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    target: float
    is_upper_bound: bool = False

    def is_met(self) -> bool:
        return self.value <= self.target if self.is_upper_bound else self.value >= self.target


def list_workload_figures(report: JsonObject) -> Iterator[Figure]:
    name = report["workload"]["name"]
    if name == "opd":
        yield Figure("opd, ms a step", 1e3 * report["step_seconds"], MAX_OPD_STEP_MILLISECONDS, is_upper_bound=True)
    if name == "pretrain":
        yield Figure(
            "pretrain, 1,000 tokens a second", report["tokens_per_second"] / 1e3, PRETRAIN_KILOTOKENS_PER_SECOND
        )
    if name in DECODE_BANDWIDTH_PERCENTAGES:
        percentage = 100 * report["decode_bandwidth_share"]
        yield Figure(f"{name} decoding, % of bandwidth", percentage, DECODE_BANDWIDTH_PERCENTAGES[name])
    if share := report.get("gemm_rate_share"):
        yield Figure(f"{name} products, % of cuBLAS's rate", 100 * share, GEMM_PERCENTAGE)


def list_peer_figures(comparison: JsonObject) -> Iterator[Figure]:
    for peer, target in PEER_RATIOS.get(comparison["name"], {}).items():
        if ratio := comparison["peers"].get(peer, {}).get("ratio"):
            yield Figure(f"{comparison['name']}, ratio to {peer} PyTorch", ratio, target)


def list_kernel_figures(kernels: list[JsonObject]) -> Iterator[Figure]:
    for family in STREAMING_FAMILIES:
        rates = [
            kernel["gigabytes_per_second"]
            for kernel in kernels
            if get_family(kernel["case"]) == family
            and kernel["gigabytes_per_second"] * kernel["microseconds"] * 1e3 >= MIN_STREAMING_BYTE_COUNT
        ]
        if rates:
            yield Figure(f"{family}, slowest large case, GB/s", min(rates), STREAMING_GIGABYTES_PER_SECOND)
    for kernel in kernels:
        if kernel["case"] == ATTENTION_CASE:
            operation, rate = kernel["operation"], kernel["teraflops_per_second"]
            yield Figure(f"attention {operation}, TFLOP/s", rate, ATTENTION_TERAFLOPS_PER_SECOND[operation])
        if kernel["case"] == HEADS_CASE:
            yield Figure("heads and JSD, ms", kernel["microseconds"] / 1e3, MAX_HEADS_MILLISECONDS, is_upper_bound=True)


def list_figures(parts: list[JsonObject]) -> Iterator[Figure]:
    reports = [part["report"] for part in parts if part["report"] and "--no-graphs" not in part["name"]]
    reports = [report for report in reports if not report.get("is_emulated")]
    kernels = [kernel for report in reports for kernel in report.get("kernels", [])]
    for report in reports:
        for workload in report.get("workloads", []):
            yield from list_workload_figures(workload)
        for comparison in report.get("comparisons", []):
            yield from list_peer_figures(comparison)
    yield from list_kernel_figures(kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    figures = list(list_figures(json.loads(parser.parse_args().file.read_text())["parts"]))
    if figures:
        print(f"\n{'':44}{'measured':>10}{'H100 target':>13}")
    for figure in figures:
        print(f"{figure.name:44}{figure.value:10.2f}{figure.target:13}  {'met' if figure.is_met() else 'missed'}")


if __name__ == "__main__":
    main()
