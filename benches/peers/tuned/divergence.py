"""The heads and the generalized Jensen-Shannon divergence, in chunks of rows and with an analytic gradient."""

import torch
from torch import Tensor
from torch.nn import functional

from tuned.compilation import compile_function
from tuned.head import differentiate_head

METRIC_NAMES = ("loss", "forward_kl", "reverse_kl", "top1_agreement")


def differentiate_divergence(
    student_logits: Tensor, teacher_logits: Tensor, row_weights: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    """Returns the weighted sums of `METRIC_NAMES` and the gradient of the loss, for 0 < beta < 1."""
    student_log, teacher_log = student_logits.float().log_softmax(-1), teacher_logits.float().log_softmax(-1)
    student, teacher = student_log.exp(), teacher_log.exp()
    # One logarithm, where `logaddexp` would add an exponential.
    mixture_log = (beta * teacher + (1 - beta) * student).clamp(min=torch.finfo(torch.float32).tiny).log()
    student_kl = (student * (student_log - mixture_log)).sum(-1)
    teacher_kl = (teacher * (teacher_log - mixture_log)).sum(-1)
    gradient = (1 - beta) * row_weights[:, None] * student * (student_log - mixture_log - student_kl[:, None])
    metrics = [
        beta * teacher_kl + (1 - beta) * student_kl,
        (teacher * (teacher_log - student_log)).sum(-1),
        (student * (student_log - teacher_log)).sum(-1),
        (student_logits.argmax(-1) == teacher_logits.argmax(-1)).float(),
    ]
    return (torch.stack(metrics) * row_weights).sum(-1), gradient.to(student_logits.dtype)


differentiate_chunk = compile_function(differentiate_divergence)


def differentiate_heads(
    student: tuple[Tensor, Tensor], teacher: tuple[Tensor, Tensor], chunk_weights: Tensor, beta: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the metrics and the gradients of `student`.

    Each model is its head's (input, weight). `chunk_weights` is [chunk, row].
    """

    def differentiate_logits(logits: Tensor, rows: slice, row_weights: Tensor) -> tuple[Tensor, Tensor]:
        return differentiate_chunk(logits, functional.linear(teacher[0][rows], teacher[1]), row_weights, beta)

    results: tuple[Tensor, Tensor, Tensor] = differentiate_head(*student, chunk_weights, differentiate_logits)
    return results
