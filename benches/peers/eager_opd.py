"""On-policy distillation in eager PyTorch: transformers' `generate`, autocast, whole logits and default AdamW."""

import math
from pathlib import Path

import torch
from eager_update import update_weights
from measurement import Metrics, Settings
from opd_steps import measure_distiller, replay_training
from random_models import create_random_model
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM
from workloads import JsonObject, get_completion_lengths, get_generation_count

# About ten float32 tensors of this size are live at once. Only opd-think needs several micro-batches.
MAX_LOGIT_COUNT = 700_000_000
# Not cuDNN, which would build a plan for each length of the growing cache.
DECODE_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def compute_kl(source_log: Tensor, target_log: Tensor) -> Tensor:
    return (source_log.exp() * (source_log - target_log)).sum(-1)


def compute_metrics(student_logits: Tensor, teacher_logits: Tensor, beta: float) -> dict[str, Tensor]:
    """Returns each token's generalized Jensen-Shannon divergence for 0 < beta < 1, and the metrics that a run logs."""
    student_log, teacher_log = student_logits.float().log_softmax(-1), teacher_logits.float().log_softmax(-1)
    mixture_log = torch.logaddexp(teacher_log + math.log(beta), student_log + math.log1p(-beta))
    loss = beta * compute_kl(teacher_log, mixture_log) + (1 - beta) * compute_kl(student_log, mixture_log)
    with torch.no_grad():
        return {
            "loss": loss,
            "forward_kl": compute_kl(teacher_log, student_log),
            "reverse_kl": compute_kl(student_log, teacher_log),
            "top1_agreement": (student_logits.argmax(-1) == teacher_logits.argmax(-1)).float(),
        }


class Trainer:
    """The student has float32 weights; `dtype` is that of the teacher and of autocast."""

    def __init__(
        self, workload: JsonObject, student: nn.Module, teacher: nn.Module, dtype: torch.dtype, max_logit_count: int
    ) -> None:
        self.workload = workload
        self.student = student
        self.teacher = teacher.eval().requires_grad_(False)
        self.optimizer = torch.optim.AdamW(student.parameters(), lr=workload["learning_rate"])
        self.autocast = torch.autocast(student.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
        self.lengths = get_completion_lengths(workload)
        self.row_ends = workload["prompt_length"] + torch.tensor(self.lengths, device=student.device)
        self.micro_batch_size = max(1, max_logit_count // (max(self.lengths) * workload["student"]["vocab_size"]))

    def generate_sequences(self, prompts: Tensor) -> Tensor:
        """Every row runs to the longest one's end: `generate` would keep finished rows in the batch anyway."""
        with torch.no_grad(), self.autocast, sdpa_kernel(DECODE_BACKENDS):
            return self.student.eval().generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=max(self.lengths),
                num_return_sequences=get_generation_count(self.workload),
                do_sample=True,
                top_k=0,
            )

    def compute_token_metrics(self, token_ids: Tensor, row_ends: Tensor) -> dict[str, Tensor]:
        """Returns [row, completion token], with zeros past `row_ends`."""
        mask = torch.arange(token_ids.shape[1], device=token_ids.device) < row_ends[:, None]
        completion_mask = mask[:, self.workload["prompt_length"] :]
        options = {"attention_mask": mask, "logits_to_keep": completion_mask.shape[1] + 1, "use_cache": False}
        with self.autocast:
            student_logits = self.student.train()(token_ids, **options).logits[:, :-1]
            with torch.no_grad():
                teacher_logits = self.teacher(token_ids, **options).logits[:, :-1]
        metrics = compute_metrics(student_logits, teacher_logits, self.workload["beta"])
        return {name: values * completion_mask for name, values in metrics.items()}

    def train_on_sequences(self, token_ids: Tensor) -> Metrics:
        means: dict[str, Tensor] = {}
        for start in range(0, len(token_ids), self.micro_batch_size):
            rows = slice(start, start + self.micro_batch_size)
            length = self.workload["prompt_length"] + max(self.lengths[rows])
            for name, values in self.compute_token_metrics(token_ids[rows, :length], self.row_ends[rows]).items():
                share = values.sum() / sum(self.lengths)
                if name == "loss":
                    share.backward()
                means[name] = means.get(name, 0) + share.detach()
        return update_weights(self.student, self.optimizer, means)


def load_models(directory: Path) -> tuple[nn.Module, nn.Module]:
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(directory / role, dtype=torch.float32) for role in ("student", "teacher")
    )
    return student, teacher


def measure_workload(workload: JsonObject, settings: Settings) -> JsonObject:
    student = create_random_model(workload["student"], settings.device, torch.float32)
    teacher = create_random_model(workload["teacher"], settings.device, settings.dtype)
    return measure_distiller(Trainer(workload, student, teacher, settings.dtype, MAX_LOGIT_COUNT), workload, settings)


def replay_steps(workload: JsonObject, directory: Path) -> list[Metrics]:
    # Three rows in a micro-batch, so that a replay covers both padding and accumulation.
    max_logit_count = 3 * workload["completion_length"] * workload["student"]["vocab_size"]
    trainer = Trainer(workload, *load_models(directory), torch.float32, max_logit_count)
    return replay_training(trainer.train_on_sequences, directory)
