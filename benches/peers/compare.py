#!/usr/bin/env python3
"""Runs one workload with `retort bench` and then in eager PyTorch, and prints both times and their ratio.

Other flags (--device, --dtype, --threads, --steps, --layers, ...) go to `retort bench`. The peer takes its device,
dtype, thread count and sizes from retort's report, so both do the same work.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import eager_opd
import eager_rlcd
import torch
from measurement import JsonObject

# An eager step takes seconds even on a GPU.
MAX_PEER_STEP_COUNT = 3


def run_retort(binary: str, workload_name: str, flags: list[str]) -> JsonObject:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "report.json"
        status = subprocess.run([binary, "bench", workload_name, "--json", str(path), *flags]).returncode
        if status != 0:
            sys.exit(f"error: retort bench exited with status {status}")
        report: JsonObject = json.loads(path.read_text())
        return report


def print_comparison(ours: JsonObject, eager: JsonObject) -> None:
    print(f"\n{'':10}{'retort':>14}{'eager PyTorch':>16}{'ratio':>9}")
    for phase in ("step", "rollout", "training"):
        if f"{phase}_seconds" not in ours:
            continue
        our_seconds, eager_seconds = ours[f"{phase}_seconds"], eager[f"{phase}_seconds"]
        print(
            f"{phase:10}{1e3 * our_seconds:11.2f} ms{1e3 * eager_seconds:13.2f} ms{eager_seconds / our_seconds:8.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("binary", help="the retort executable")
    parser.add_argument("workload", help="opd, opd-wide, opd-smol, opd-qwen, rlcd or rlcd-long")
    parser.add_argument("--recompute", action="store_true", help="gradient checkpointing in the rlcd peer")
    parser.add_argument("--json", type=Path, metavar="FILE", help="writes both reports and the ratio to this file")
    arguments, flags = parser.parse_known_args()
    if arguments.workload == "kernels":
        parser.error("the kernels workload has no peer")

    report = run_retort(arguments.binary, arguments.workload, flags)
    ours = report.pop("workloads")[0]
    del report["kernels"]
    # PyTorch cannot run on the emulator, so a rehearsal runs it on the CPU and has no ratio.
    device = torch.device("cpu" if report["is_emulated"] else report["device"])
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit(f"error: retort ran on {device}, but torch {torch.__version__} cannot use a GPU")
    torch.set_num_threads(report["thread_count"])
    step_count = min(len(ours["steps"]) - ours["warmup_step_count"], MAX_PEER_STEP_COUNT)
    dtype = getattr(torch, report["dtype"])
    step_counts = (min(ours["warmup_step_count"], 1), step_count)
    if arguments.workload.startswith("rlcd"):
        eager = eager_rlcd.measure_workload(ours["workload"], device, dtype, step_counts, arguments.recompute)
    else:
        eager = eager_opd.measure_workload(ours["workload"], device, dtype, step_counts)

    ratio = None if report["is_emulated"] else eager["step_seconds"] / ours["step_seconds"]
    if ratio is None:
        print("\nThe peer ran on the CPU; times from the emulator are not compared.")
    else:
        print_comparison(ours, eager)
    if arguments.json:
        arguments.json.write_text(json.dumps({**report, "retort": ours, "eager": eager, "ratio": ratio}, indent=2))


if __name__ == "__main__":
    main()
