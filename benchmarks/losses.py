"""The losses that are raced, in plain PyTorch. Nothing here comes from opdkern, so that it can judge opdkern."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.states import Batch, as_sequences

TOP_K = 256
CLIP = 0.2
ADVANTAGE_BOUNDS = (-10.0, 10.0)
# Liger and TRL choose a divergence by the teacher's share of the mixture.
BETAS = {"reverse_kl": 1.0, "forward_kl": 0.0, "jsd": 0.5}

# Returns a scalar to differentiate, or a tuple of values that have no gradient.
Forward = Callable[[Batch], Tensor | tuple[Tensor, ...]]


class Outcome(NamedTuple):
    values: tuple[Tensor, ...]
    gradients: tuple[Tensor, ...]


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def jsd(student: Tensor, teacher: Tensor) -> Tensor:
    mixture = torch.logaddexp(student, teacher) - math.log(2)
    return (kl(student, mixture) + kl(teacher, mixture)) / 2


def top_k_reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    top, ids = student.topk(TOP_K, sorted=False)
    return kl(top, teacher.gather(-1, ids))


def policy_objective(logprobs: Tensor, batch: Batch) -> Tensor:
    ratio = (logprobs - batch.old_logprobs).exp()
    return -torch.minimum(ratio * batch.advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * batch.advantages)


def opd_objective(logprobs: Tensor, batch: Batch) -> Tensor:
    advantages = (batch.teacher_logprobs - logprobs.detach()).clamp(*ADVANTAGE_BOUNDS)
    return -advantages * (logprobs - logprobs.detach()).exp()


def opd_advantages(batch: Batch) -> tuple[Tensor, ...]:
    """The clipped advantages, each response's mean after and before clipping, and the share clipped."""
    raw = as_sequences(batch.teacher_logprobs - batch.logprobs)
    clipped = raw.clamp(*ADVANTAGE_BOUNDS)
    return clipped, clipped.mean(-1), raw.mean(-1), (clipped != raw).to(raw.dtype).mean()


# From both models' log-probs over the vocabulary to a loss for each token.
DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "reverse_kl": kl,
    "forward_kl": lambda student, teacher: kl(teacher, student),
    "jsd": jsd,
    "top_k": top_k_reverse_kl,
    "logits_kl": kl,
}
# From the sampled tokens' log-probs to a loss for each token.
OBJECTIVES: dict[str, Callable[[Tensor, Batch], Tensor]] = {
    "logprobs": lambda logprobs, batch: -logprobs,
    "policy": policy_objective,
    "opd": opd_objective,
}
LOSSES = (*DIVERGENCES, *OBJECTIVES, "opd_advantages")


def trained_fields(loss: str) -> tuple[str, ...]:
    """The fields of a batch that get a gradient."""
    return {"logits_kl": ("logits",), "opd_advantages": ()}.get(loss, ("hidden", "weight"))


def operands(loss: str, batch: Batch) -> Batch:
    """The batch with everything that the loss reads, and with gradients asked for."""
    batch = batch.with_logits() if loss == "logits_kl" else batch
    return batch._replace(**{name: getattr(batch, name).detach().requires_grad_() for name in trained_fields(loss)})


def project(loss: str, batch: Batch) -> tuple[Tensor, ...]:
    """The student's logits, and the teacher's if the loss needs them."""
    if loss == "logits_kl":
        return batch.logits, batch.teacher_logits
    logits = batch.hidden @ batch.weight.T
    return (logits, batch.teacher_hidden @ batch.teacher_weight.T) if loss in DIVERGENCES else (logits,)


def token_losses(loss: str, batch: Batch, *logits: Tensor) -> Tensor:
    if loss in DIVERGENCES:
        return DIVERGENCES[loss](*(each.log_softmax(-1) for each in logits))
    return OBJECTIVES[loss](-torch.nn.functional.cross_entropy(logits[0], batch.tokens, reduction="none"), batch)


def loss_scale(dtype: torch.dtype) -> float:
    """Without the scale that fp16 training applies, the gradient of a mean underflows."""
    return 1024.0 if dtype == torch.float16 else 1.0


def forward_backward(forward: Forward, loss: str, batch: Batch) -> Outcome:
    value = forward(batch)
    if isinstance(value, tuple):
        return Outcome(value, ())
    trained = [getattr(batch, name) for name in trained_fields(loss)]
    gradients = torch.autograd.grad(value, trained, torch.full_like(value, loss_scale(batch.hidden.dtype)))
    return Outcome((value.detach(),), gradients)
