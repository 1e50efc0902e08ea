#!/usr/bin/env python3
"""Runs workloads with `retort bench` and then with its PyTorch peers, and prints the times and their ratios.

Other flags (--device, --dtype, --threads, --steps, --layers, ...) follow the workloads, and go to `retort bench`. A
peer takes its device, dtype, thread count and sizes from retort's report, so both do the same work.
"""

import argparse
import json
import sys
from pathlib import Path

from processes import run_compilation_jobs, run_peer, run_retort
from tables import print_comparison
from workloads import JsonObject

# The most timed steps of each peer. An eager step takes seconds even on a GPU.
PEER_STEP_COUNTS = {"eager": 3, "tuned": 10}
# Compiled functions are per layer, and an encoder's first layer differs from the others.
COMPILATION_FLAGS = {"--layers": "2", "--steps": "1", "--warmup-steps": "0"}


def parse_peers(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(PEER_STEP_COUNTS):
        raise argparse.ArgumentTypeError(f"expected some of {','.join(PEER_STEP_COUNTS)}, got {','.join(unknown)}")
    return text.split(",")


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("binary", help="the retort executable")
    parser.add_argument("workloads", nargs="+", metavar="workload", help="as for `retort bench`")
    parser.add_argument("--peers", type=parse_peers, help="with commas [default: all on a GPU, else eager]")
    parser.add_argument("--recompute", action="store_true", help="gradient checkpointing in the eager rlcd peer")
    parser.add_argument("--json", type=Path, metavar="FILE", help="writes every report to this file, after each peer")
    parser.add_argument("--peer-timeout", type=float, metavar="SECONDS", help="for each peer of each workload")
    parser.add_argument("--compile-timeout", type=float, default=600, metavar="SECONDS", help="for all jobs together")
    stages = parser.add_mutually_exclusive_group()
    stages.add_argument(
        "--compile-only", action="store_true", help="stops once the tuned peers are in Inductor's cache"
    )
    stages.add_argument("--compiled", type=Path, metavar="FILE", help="the --json file of a run with --compile-only")
    return parser.parse_known_args()


def is_gpu_report(report: JsonObject) -> bool:
    return report["device"] != "cpu" and not report["is_emulated"]


def create_request(peer: str, report: JsonObject, **options: object) -> JsonObject:
    ours = report["workloads"][0]
    settings = {
        # PyTorch cannot run on the emulator.
        "device": report["device"] if is_gpu_report(report) else "cpu",
        "dtype": report["dtype"],
        "warmup_step_count": min(ours["warmup_step_count"], 1),
        "step_count": min(len(ours["steps"]) - ours["warmup_step_count"], PEER_STEP_COUNTS[peer]),
    }
    return {
        "peer": peer,
        "workload": ours["workload"],
        "thread_count": report["thread_count"],
        "settings": settings | options,
    }


def compile_peers(arguments: argparse.Namespace, flags: list[str]) -> dict[str, dict[str, JsonObject]]:
    """Compiles the tuned peers of all workloads in parallel, on two-layer models."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in COMPILATION_FLAGS:
        parser.add_argument(flag)
    flags = parser.parse_known_args(flags)[1] + [f"{flag}={value}" for flag, value in COMPILATION_FLAGS.items()]
    reports = (run_retort(arguments.binary, name, flags, is_quiet=True) for name in arguments.workloads)
    requests = [create_request("tuned", report) for report in reports if "error" not in report]
    return run_compilation_jobs(requests, arguments.compile_timeout)


def compare_with_peer(peer: str, report: JsonObject, arguments: argparse.Namespace, jobs: JsonObject) -> JsonObject:
    failed_jobs = {job: result["error"] for job, result in jobs.items() if "error" in result}
    request = create_request(peer, report, recomputes=arguments.recompute, failed_jobs=failed_jobs)
    theirs = run_peer(request, arguments.peer_timeout, {})
    # On the CPU the tuned peer is not compiled, and a ratio to it would flatter retort.
    is_comparable = is_gpu_report(report) or (peer != "tuned" and not report["is_emulated"])
    if "step_seconds" in theirs and is_comparable:
        theirs["ratio"] = theirs["step_seconds"] / report["workloads"][0]["step_seconds"]
    return theirs


def main() -> int:
    def write_results() -> None:
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))

    arguments, flags = parse_arguments()
    results: JsonObject = {"compilation": {}, "comparisons": []}
    if arguments.compile_only:
        results["compilation"] = compile_peers(arguments, flags)
        write_results()
        jobs = [results["compilation"].get(name, {}).get("training", {"error": ""}) for name in arguments.workloads]
        return int(any("error" in job for job in jobs))

    compilation = json.loads(arguments.compiled.read_text())["compilation"] if arguments.compiled else None
    has_failed = False
    for name in arguments.workloads:
        report = run_retort(arguments.binary, name, flags)
        if "error" in report:
            print(f"error: {name}: {report['error']}", file=sys.stderr)
            has_failed = True
            continue
        peers = arguments.peers or (list(PEER_STEP_COUNTS) if is_gpu_report(report) else ["eager"])
        if compilation is None and "tuned" in peers and is_gpu_report(report):
            compilation = results["compilation"] = compile_peers(arguments, flags)
        comparison = {key: value for key, value in report.items() if key not in ("workloads", "kernels")}
        comparison |= {"name": name, "retort": report["workloads"][0], "peers": {}}
        results["comparisons"].append(comparison)
        for peer in peers:
            theirs = compare_with_peer(peer, report, arguments, (compilation or {}).get(name, {}))
            comparison["peers"][peer] = theirs
            has_failed |= "error" in theirs
            write_results()
        print_comparison(comparison)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
