#!/usr/bin/env python3
"""Times `retort generate` against transformers, or `retort predict` against laya, on the CPU in float32.

Both load one directory of random weights, and must give the same results. retort's time is that of its whole process.
The peer's time includes loading the model, but not starting Python or importing packages.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from commands import COMMANDS, Sizes
from measurement import measure_seconds


def parse_override(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    return key, json.loads(value)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the retort executable")
    parser.add_argument("command", choices=COMMANDS, help="on SmolLM2-135M or on ModernBERT-base")
    parser.add_argument(
        "--set",
        type=parse_override,
        action="append",
        default=[],
        metavar="KEY=JSON",
        help="overrides a key of the model's config",
    )
    parser.add_argument("--rows", type=int, metavar="N", help="prompts or records [default: 8 or 64]")
    parser.add_argument("--length", type=int, default=128, metavar="N", help="tokens of a prompt or the longest state")
    parser.add_argument("--completion-length", type=int, default=256, metavar="N")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="a time is the median of this many runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="writes the times and the ratio to this file")
    return parser.parse_args()


def main() -> None:
    arguments, cpu = parse_arguments(), torch.device("cpu")
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        directory, output_path = Path(name), Path(name) / "output.jsonl"
        sizes = Sizes(arguments.rows, arguments.length, arguments.completion_length)
        job = COMMANDS[arguments.command](directory, dict(arguments.set), sizes)
        flags = ["--device=cpu", f"--threads={arguments.threads}", f"--out={output_path}", "--overwrite"]
        command = [arguments.binary, arguments.command, *job.flags, *flags]
        runs: dict[str, list[float]] = {"retort": [], "peer": []}
        for _ in range(arguments.runs):
            runs["retort"].append(measure_seconds(lambda: subprocess.run(command, check=True), cpu))
            runs["peer"].append(measure_seconds(job.run_peer, cpu))
        if difference := job.find_difference([json.loads(line) for line in output_path.read_text().splitlines()]):
            sys.exit(f"error: retort and {job.peer_name} disagree: {difference}")
    ours, theirs = (statistics.median(seconds) for seconds in runs.values())
    print(f"{arguments.command}: retort {ours:.2f} s, {job.peer_name} {theirs:.2f} s, ratio {theirs / ours:.2f}x")
    if arguments.json:
        arguments.json.write_text(json.dumps({"seconds": runs, "ratio": theirs / ours}, indent=1))


if __name__ == "__main__":
    main()
