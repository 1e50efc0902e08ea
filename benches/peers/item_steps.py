"""The steps of a workload whose items keep their lengths and get new random tokens, for any peer."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from measurement import Metrics, Settings, create_report, read_clock
from torch import Tensor
from workloads import JsonObject

TrainOnItems = Callable[[list[Tensor]], Metrics]


def measure_training(train_on_items: TrainOnItems, workload: JsonObject, settings: Settings) -> JsonObject:
    steps = []
    for _ in range(settings.warmup_step_count + settings.step_count):
        token_ids = [torch.randint(workload["model"]["vocab_size"], (item["length"],)) for item in workload["items"]]
        start = read_clock(settings.device)
        metrics = train_on_items(token_ids)
        steps.append({"seconds": read_clock(settings.device) - start, **metrics})
    return create_report(steps, settings)


def replay_training(train_on_items: TrainOnItems, directory: Path) -> list[Metrics]:
    steps = json.loads((directory / "token_ids.json").read_text())
    return [train_on_items([torch.tensor(row) for row in rows]) for rows in steps]
