#!/usr/bin/env python3
"""Runs workloads with `retort bench` and then with its PyTorch peers, and prints the times and their ratios.

Other flags (--device, --dtype, --threads, --steps, --layers, ...) follow the workloads, and go to `retort bench`. A
peer takes its device, dtype, thread count and sizes from retort's report, so both do the same work.
"""

import argparse
import importlib.util
import json
import shutil
import sys
from pathlib import Path

from processes import TIMEOUT, run_compilation_jobs, run_peer, run_retort
from tables import print_comparison
from workloads import JsonObject

# The most timed steps of each peer. An eager step takes seconds even on a GPU.
PEER_STEP_COUNTS = {"eager": 3, "tuned": 10, "trl": 3, "llama": 3}
# The tuned peer of `kernels` is the fastest of several implementations, eager ones included.
JOB_PEERS = {
    "opd": ["eager", "tuned", "trl", "llama"],
    "rlcd": ["eager", "tuned"],
    "pretrain": ["eager", "tuned"],
    "sft": ["eager", "tuned"],
    "dpo": ["eager"],
    "zoo": ["eager"],
    "kernels": ["tuned"],
}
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
    parser.add_argument(
        "--peers", type=parse_peers, help="some of eager,tuned,trl,llama [default: all on a GPU, else eager]"
    )
    parser.add_argument("--recompute", action="store_true", help="gradient checkpointing in the eager rlcd peer")
    parser.add_argument("--json", type=Path, metavar="FILE", help="writes every report to this file, after each peer")
    parser.add_argument("--peer-timeout", type=float, metavar="SECONDS", help="for each peer of each workload")
    parser.add_argument("--compile-timeout", type=float, default=600, metavar="SECONDS", help="for all jobs together")
    parser.add_argument(
        "--compile-only", action="store_true", help="stops once the tuned peers are in Inductor's cache"
    )
    parser.add_argument(
        "--compiled", type=Path, metavar="FILE", help="the --json file of a run with --compile-only, if it exists"
    )
    return parser.parse_known_args()


def get_peers(workload_name: str) -> list[str]:
    return JOB_PEERS[workload_name.partition("-")[0]]


def is_gpu_report(report: JsonObject) -> bool:
    return report["device"] != "cpu" and not report["is_emulated"]


def supports_tuned_peer(report: JsonObject) -> bool:
    return not is_gpu_report(report) or report["dtype"] == "bfloat16"


def create_request(peer: str, report: JsonObject, **options: object) -> JsonObject:
    ours = report["retort"]
    # PyTorch cannot run on the emulator, and its bfloat16 is very slow on some CPUs.
    device, dtype = ("cpu", "float32") if report["is_emulated"] else (report["device"], report["dtype"])
    settings = {"device": device, "dtype": dtype, **options}
    if "steps" in ours:
        settings["warmup_step_count"] = min(ours["warmup_step_count"], 1)
        settings["step_count"] = min(len(ours["steps"]) - ours["warmup_step_count"], PEER_STEP_COUNTS[peer])
    return {"peer": peer, "workload": ours["workload"], "thread_count": report["thread_count"], "settings": settings}


def compile_peers(arguments: argparse.Namespace, flags: list[str]) -> dict[str, dict[str, JsonObject]]:
    """Compiles the tuned peers of all training workloads in parallel, on two-layer models."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in COMPILATION_FLAGS:
        parser.add_argument(flag)
    flags = parser.parse_known_args(flags)[1] + [f"{flag}={value}" for flag, value in COMPILATION_FLAGS.items()]
    names = [name for name in arguments.workloads if name != "kernels" and "tuned" in get_peers(name)]
    reports = (run_retort(arguments.binary, name, flags, is_quiet=True) for name in names)
    requests = [
        create_request("tuned", report) for report in reports if "error" not in report and supports_tuned_peer(report)
    ]
    return run_compilation_jobs(requests, arguments.compile_timeout)


def select_peers(report: JsonObject, requested_peers: list[str] | None) -> list[str]:
    peers = get_peers(report["retort"]["workload"]["name"])
    if requested_peers and len(peers) > 1:
        return [peer for peer in requested_peers if peer in peers]
    return peers if is_gpu_report(report) else peers[:1]


def compare_with_peer(peer: str, report: JsonObject, arguments: argparse.Namespace, jobs: JsonObject) -> JsonObject:
    if peer == "trl" and not importlib.util.find_spec("trl"):
        return {"skip_reason": f"{sys.executable} lacks trl"}
    if peer == "llama" and not shutil.which("llama-batched-bench"):
        return {"skip_reason": "llama.cpp's llama-batched-bench is not on PATH"}
    if peer == "tuned" and not supports_tuned_peer(report):
        return {"skip_reason": "FlashAttention has no float32 kernels"}
    # A variant that ran out of time may be the fastest, so the peer compiles it itself.
    failed_jobs = {job: result["error"] for job, result in jobs.items() if result.get("error", TIMEOUT) != TIMEOUT}
    request = create_request(peer, report, recomputes=arguments.recompute, failed_jobs=failed_jobs)
    theirs, ours = run_peer(request, arguments.peer_timeout, {}), report["retort"]
    # On the CPU the tuned peer is not compiled, so a ratio to it would be too high.
    if is_gpu_report(report) or (peer != "tuned" and not report["is_emulated"]):
        if key := next((key for key in ("step_seconds", "rollout_seconds") if key in theirs), None):
            theirs["ratio"] = theirs[key] / ours[key]
        for index, kernel in enumerate(theirs.get("kernels", [])):
            our_kernel = ours["workload"]["kernels"][index]
            # In that case retort skips the rows without a gradient, and PyTorch updates them all.
            if "seconds" in kernel and "adamw-rows" not in our_kernel["case"]:
                kernel["ratio"] = 1e6 * kernel["seconds"] / our_kernel["microseconds"]
    return theirs


def main() -> int:
    def write_results() -> None:
        if arguments.json:
            arguments.json.write_text(json.dumps({"compilation": compilation, "comparisons": comparisons}, indent=1))

    arguments, flags = parse_arguments()
    is_compiled = arguments.compiled and arguments.compiled.exists()
    compilation = json.loads(arguments.compiled.read_text())["compilation"] if is_compiled else {}
    comparisons: list[JsonObject] = []
    if arguments.compile_only:
        compilation = compile_peers(arguments, flags)
        write_results()
        # A variant that fails is only skipped later. Without any job, the measuring run reports the cause.
        return int(any("error" in jobs["training"] for jobs in compilation.values()))

    has_failed = False
    for name in arguments.workloads:
        report = run_retort(arguments.binary, name, flags)
        if "error" in report:
            print(f"error: {name}: {report['error']}", file=sys.stderr)
            has_failed = True
            continue
        comparisons.append(report | {"name": name, "peers": {}})
        for peer in select_peers(report, arguments.peers):
            if peer == "tuned" and is_gpu_report(report) and name not in compilation:
                if name == "kernels":
                    compilation |= run_compilation_jobs([create_request(peer, report)], arguments.compile_timeout)
                else:
                    compilation |= compile_peers(arguments, flags)
            theirs = compare_with_peer(peer, report, arguments, compilation.get(name, {}))
            comparisons[-1]["peers"][peer] = theirs
            has_failed |= any("error" in result for result in (theirs, *theirs.get("kernels", [])))
            write_results()
        print_comparison(comparisons[-1])
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
