"""Starts retort and the peers. Each peer has a process, so that a crash or a timeout loses no other figure."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tuned.variants import list_compilation_jobs
from workloads import JsonObject

MAX_LOG_LENGTH = 6000
TIMEOUT = "timed out"


def run_retort(binary: str, workload_name: str, flags: list[str], is_quiet: bool = False) -> JsonObject:
    """Returns the description of the device with the workload's report under `retort`, or an `error`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "report.json"
        command = [binary, "bench", workload_name, "--json", str(path), *flags]
        status = subprocess.run(command, stdout=subprocess.DEVNULL if is_quiet else None).returncode
        if status != 0:
            return {"error": f"retort exited with status {status}"}
        report: JsonObject = json.loads(path.read_text())
    workloads, kernels = report.pop("workloads"), report.pop("kernels")
    return report | {"retort": workloads[0] if workloads else {"workload": {"name": "kernels", "kernels": kernels}}}


def run_peer(request: JsonObject, timeout_seconds: float | None, environment: dict[str, str]) -> JsonObject:
    """Returns the peer's report, or its `error` and the end of its `log`. `environment` has only defaults."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "request.json").write_text(json.dumps(request))
        command = [sys.executable, "-B", str(Path(__file__).with_name("run_peer.py")), "run", name]
        error = None
        # A pipe would stay open in the compiler's worker processes after a timeout.
        with (directory / "log").open("w") as file:
            try:
                subprocess.run(command, stdout=file, stderr=file, env=environment | os.environ, timeout=timeout_seconds)
            except subprocess.TimeoutExpired:
                error = TIMEOUT
        path, log = directory / "report.json", (directory / "log").read_text(errors="replace").strip()
        if path.exists():
            report: JsonObject = json.loads(path.read_text())
        else:
            report = {"error": error or log.rpartition("\n")[2] or "crashed", "log": log[-MAX_LOG_LENGTH:]}
    return report | {"process_seconds": time.monotonic() - start}


def run_compilation_jobs(requests: list[JsonObject], timeout_seconds: float) -> dict[str, dict[str, JsonObject]]:
    """Fills Inductor's cache for the tuned peer on every core. Returns the result of each job of each workload."""
    jobs: list[JsonObject] = [
        request | {"job": job} for request in requests for job in list_compilation_jobs(request["workload"])
    ]
    # These take longest, and no figure exists without them.
    jobs.sort(key=lambda request: request["job"] != "training")
    core_count, deadline = len(os.sched_getaffinity(0)), time.monotonic() + timeout_seconds

    def run_job(request: JsonObject) -> JsonObject:
        thread_count = max(core_count // len(jobs), 4 if request["job"] == "training" else 1)
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(thread_count)}
        return run_peer(request | {"thread_count": 1}, max(0.0, deadline - time.monotonic()), environment)

    results: dict[str, dict[str, JsonObject]] = {}
    with ThreadPoolExecutor(core_count) as executor:
        for request, result in zip(jobs, executor.map(run_job, jobs), strict=True):
            name, job = request["workload"]["name"], request["job"]
            print(f"compile {name:10}{job:28}{result['process_seconds']:4.0f} s  {result.get('error', '')}", flush=True)
            results.setdefault(name, {})[job] = result
    return results
