"""Runs one peer in this process. `compare.py` and the tests start it."""

import argparse
import importlib
import json
import sys
from pathlib import Path
from types import ModuleType

import torch
from measurement import Settings
from workloads import JsonObject, get_job_name


def import_peer(peer: str, workload: JsonObject) -> ModuleType:
    job = get_job_name(workload)
    return importlib.import_module(f"tuned.{job}" if peer == "tuned" else f"{peer}_{job}")


def run_request(request: JsonObject) -> JsonObject:
    """`request` has the peer, the workload, the thread count, the settings and perhaps a compilation job."""
    workload, fields = request["workload"], request["settings"]
    settings = Settings(**fields | {"device": torch.device(fields["device"]), "dtype": getattr(torch, fields["dtype"])})
    if settings.device.type == "cuda" and not torch.cuda.is_available():
        sys.exit(f"retort ran on {settings.device}, but torch {torch.__version__} cannot use a GPU")
    torch.set_num_threads(request["thread_count"])
    torch.manual_seed(0)
    module = import_peer(request["peer"], workload)
    if "job" in request:
        module.run_compilation_job(workload, settings, request["job"])
        return {}
    report: JsonObject = module.measure_workload(workload, settings)
    packages = [name for name in ("torch", "transformers", "trl", "vllm") if name in sys.modules]
    return report | {"versions": {name: sys.modules[name].__version__ for name in packages}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="reads request.json, and writes report.json")
    replay = commands.add_parser(
        "replay", help="trains on workload.json, token_ids.json and the weights, and writes steps.json"
    )
    replay.add_argument("peer")
    for command in (run, replay):
        command.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    directory = arguments.directory
    if arguments.command == "run":
        report = run_request(json.loads((directory / "request.json").read_text()))
        (directory / "report.json").write_text(json.dumps(report))
    else:
        workload = json.loads((directory / "workload.json").read_text())
        steps = import_peer(arguments.peer, workload).replay_steps(workload, directory)
        (directory / "steps.json").write_text(json.dumps(steps))


if __name__ == "__main__":
    main()
