"""On-policy distillation in eager PyTorch: transformers' `generate`, autocast, whole logits and default AdamW.

A workload is the `workload` object of a `retort bench --json` report. As a script, this replays the steps in a
directory that holds `workload.json`, `token_ids.json`, `student/` and `teacher/`, and prints each step's results.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from measurement import JsonObject, create_report, read_clock, update_weights
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM


def compute_kl(source_log: Tensor, target_log: Tensor) -> Tensor:
    return (source_log.exp() * (source_log - target_log)).sum(-1).mean()


def compute_metrics(student_logits: Tensor, teacher_logits: Tensor, beta: float) -> dict[str, Tensor]:
    """Returns the generalized Jensen-Shannon divergence for 0 < beta < 1, and the metrics that a run logs."""
    student_log, teacher_log = student_logits.float().log_softmax(-1), teacher_logits.float().log_softmax(-1)
    mixture_log = torch.logaddexp(teacher_log + math.log(beta), student_log + math.log1p(-beta))
    loss = beta * compute_kl(teacher_log, mixture_log) + (1 - beta) * compute_kl(student_log, mixture_log)
    with torch.no_grad():
        return {
            "loss": loss,
            "forward_kl": compute_kl(teacher_log, student_log),
            "reverse_kl": compute_kl(student_log, teacher_log),
            "top1_agreement": (student_logits.argmax(-1) == teacher_logits.argmax(-1)).float().mean(),
        }


class Trainer:
    """The student has float32 weights; `dtype` is that of the teacher and of autocast."""

    def __init__(self, workload: JsonObject, student: nn.Module, teacher: nn.Module, dtype: torch.dtype) -> None:
        self.workload = workload
        self.student = student
        self.teacher = teacher.eval().requires_grad_(False)
        self.optimizer = torch.optim.AdamW(student.parameters(), lr=workload["learning_rate"])
        self.autocast = torch.autocast(student.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)

    def generate_sequences(self, prompts: Tensor) -> Tensor:
        with torch.no_grad(), self.autocast:
            return self.student.eval().generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=self.workload["completion_length"],
                do_sample=True,
                top_k=0,
            )

    def train_on_sequences(self, token_ids: Tensor) -> dict[str, float]:
        options = {
            "attention_mask": torch.ones_like(token_ids),
            "logits_to_keep": self.workload["completion_length"] + 1,
            "use_cache": False,
        }
        with self.autocast:
            student_logits = self.student.train()(token_ids, **options).logits[:, :-1]
            with torch.no_grad():
                teacher_logits = self.teacher(token_ids, **options).logits[:, :-1]
        metrics = compute_metrics(student_logits, teacher_logits, self.workload["beta"])
        return update_weights(self.student, self.optimizer, metrics)


def create_random_model(config: JsonObject, device: torch.device, dtype: torch.dtype) -> nn.Module:
    # With no stop token, every rollout runs to its full length.
    with device:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, eos_token_id=None), dtype=dtype)


def measure_workload(
    workload: JsonObject, device: torch.device, dtype: torch.dtype, step_counts: tuple[int, int]
) -> JsonObject:
    """`step_counts` has the warm-up steps and the timed ones."""
    torch.manual_seed(0)
    student = create_random_model(workload["student"], device, torch.float32)
    trainer = Trainer(workload, student, create_random_model(workload["teacher"], device, dtype), dtype)
    prompts = torch.randint(workload["student"]["vocab_size"], (workload["batch_size"], workload["prompt_length"]))
    steps = []
    for _ in range(sum(step_counts)):
        start = read_clock(device)
        token_ids = trainer.generate_sequences(prompts.to(device))
        rollout_end = read_clock(device)
        metrics = trainer.train_on_sequences(token_ids)
        end = read_clock(device)
        phases = {"rollout_seconds": rollout_end - start, "training_seconds": end - rollout_end}
        steps.append({"seconds": end - start, **phases, **metrics})
    return create_report(steps, step_counts[0], device)


def replay_steps(directory: Path) -> list[dict[str, float]]:
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(directory / role, dtype=torch.float32) for role in ("student", "teacher")
    )
    trainer = Trainer(json.loads((directory / "workload.json").read_text()), student, teacher, torch.float32)
    steps = json.loads((directory / "token_ids.json").read_text())
    return [trainer.train_on_sequences(torch.tensor(token_ids)) for token_ids in steps]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    print(json.dumps(replay_steps(parser.parse_args().directory)))
