"""Checks and times a built retort on this machine's GPU, and writes one JSON file and a table.

It needs no cargo, network or model file. Each part is a process with a time limit, the most important first.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

REPOSITORY = Path(__file__).resolve().parent.parent
WORKLOADS = ["opd", "rlcd", "rlcd-long", "opd-wide", "opd-smol", "opd-qwen"]
REHEARSAL_SIZES = "--layers 1 --vocab-size 100 --batch-size 2 --prompt-length 5 --completion-length 2 --steps 1"
REHEARSED_WORKLOADS = ["opd", "rlcd"]


@dataclass(frozen=True)
class Part:
    name: str
    command: list[str]
    timeout_seconds: float
    writes_json: bool = True
    skip_reason: str | None = None


@dataclass
class Outcome:
    name: str
    status: Literal["passed", "failed", "timed out", "skipped"]
    seconds: float = 0.0
    output: str = ""
    report: Any = None


def create_parts(binary: str, is_rehearsal: bool, skips_peers: bool) -> list[Part]:
    sizes = REHEARSAL_SIZES.split() if is_rehearsal else []
    verify = [binary, "verify", *(["--filter", "decode/long"] if is_rehearsal else [])]
    bench = [binary, "bench", "--device", "cuda", *sizes]
    needs_gpu = "too large for a rehearsal" if is_rehearsal else None
    sanitizer = shutil.which("compute-sanitizer")
    peer_problem = "--skip-peers" if skips_peers else None
    if not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        peer_problem = f"{sys.executable} lacks torch or transformers"
    peer = [sys.executable, str(REPOSITORY / "benches/peers/compare.py"), binary]
    size_problems = {name: None if name in REHEARSED_WORKLOADS else needs_gpu for name in WORKLOADS}
    return [
        Part("doctor", [binary, "doctor"], 30, writes_json=False),
        Part("verify", verify, 90),
        Part("bench opd", [*bench, "opd", "--profile"], 40),
        Part("bench opd --no-graphs", [*bench, "opd", "--no-graphs"], 40),
        *(
            Part(f"bench {name}", [*bench, name, "--profile"], 60, skip_reason=size_problems[name])
            for name in WORKLOADS[1:]
        ),
        Part("bench kernels", [*bench, "kernels"], 60, skip_reason=needs_gpu),
        Part("verify --large", [binary, "verify", "--large"], 30, skip_reason=needs_gpu),
        *(
            Part(
                f"eager {name}",
                [*peer, name, "--peers", "eager", "--device", "cuda", *sizes],
                120,
                skip_reason=peer_problem or size_problems[name],
            )
            for name in WORKLOADS
        ),
        Part(
            "compute-sanitizer",
            [sanitizer or "", "--error-exitcode=1", *verify, "--dtype", "bfloat16"],
            90,
            skip_reason=needs_gpu if sanitizer else "compute-sanitizer is not on PATH",
        ),
    ]


def run_part(part: Part, remaining_seconds: float) -> Outcome:
    if part.skip_reason or remaining_seconds < 5:
        return Outcome(part.name, "skipped", output=part.skip_reason or "the total time limit was reached")
    outcome, start = Outcome(part.name, "passed"), time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "report.json"
        command = [*part.command, *(["--json", str(path)] if part.writes_json else [])]
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
        )
        try:
            outcome.output = process.communicate(timeout=min(part.timeout_seconds, remaining_seconds))[0]
            if process.returncode != 0:
                outcome.status = "skipped" if "Device not supported" in outcome.output else "failed"
        except subprocess.TimeoutExpired:
            outcome.status = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                outcome.output = process.communicate()[0]
        outcome.report = json.loads(path.read_text()) if path.exists() else None
    outcome.seconds = time.monotonic() - start
    return outcome


def require_equal_steps(outcome: Outcome, reference: Outcome) -> None:
    """Fails `outcome` unless each step's loss and gradient norm have the bits of `reference`."""
    if outcome.status == reference.status == "passed":
        actual, expected = (
            [(step["loss"], step["gradient_norm"]) for step in each.report["workloads"][0]["steps"]]
            for each in (outcome, reference)
        )
        if actual != expected:
            outcome.status = "failed"
            outcome.output += f"the steps differ from those of {reference.name}\n"


def summarize_outcome(outcome: Outcome) -> str:
    report = outcome.report or {}
    if outcome.status != "passed":
        return outcome.output.strip().rpartition("\n")[2]
    if report.get("is_emulated"):
        return "on the emulator, so not timed"
    if report.get("comparisons") and "ratio" in (eager := report["comparisons"][0]["peers"]["eager"]):
        return f"{eager['step_seconds'] * 1e3:.1f} ms a step: retort is {eager['ratio']:.1f}x as fast"
    if report.get("workloads"):
        workload = report["workloads"][0]
        step, token = workload["step_seconds"] * 1e3, workload.get("decode_microseconds_per_token")
        rate = f"{token:.1f} us a decoded token" if token else f"{workload['teraflops_per_second']:.0f} TFLOP/s"
        return f"{step:.1f} ms a step, {rate}"
    return next((f"{len(report[key])} {key}" for key in ("cases", "kernels") if key in report), "")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("binary", nargs="?", type=Path, default=REPOSITORY / "target/release/retort")
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"), metavar="FILE")
    parser.add_argument("--timeout", type=float, default=470, metavar="SECONDS", help="for all parts together")
    parser.add_argument("--rehearse", action="store_true", help="small sizes, for the emulator")
    parser.add_argument("--skip-peers", action="store_true", help="leaves out PyTorch")
    arguments = parser.parse_args()
    if not os.access(arguments.binary, os.X_OK):
        parser.error(f"{arguments.binary} is not an executable; build it with scripts/run --version")

    deadline = time.monotonic() + arguments.timeout
    outcomes: dict[str, Outcome] = {}
    for part in create_parts(str(arguments.binary.resolve()), arguments.rehearse, arguments.skip_peers):
        outcome = outcomes[part.name] = run_part(part, deadline - time.monotonic())
        if part.name == "bench opd --no-graphs":
            require_equal_steps(outcome, outcomes["bench opd"])
        print(f"{part.name:24}{outcome.status:10}{outcome.seconds:4.0f} s  {summarize_outcome(outcome)}", flush=True)
        arguments.json.write_text(json.dumps({"parts": [vars(each) for each in outcomes.values()]}, indent=1))
    print(f"details are in {arguments.json}")
    return int(any(outcome.status in ("failed", "timed out") for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
