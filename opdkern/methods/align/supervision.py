"""Losses beside the policy gradient: the baselines' self-distillation terms, and imitation for a warm-up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

import opdkern
from opdkern import Head
from opdkern.methods.base import Stats
from opdkern.rollout import Batch, Rollout


@dataclass(frozen=True)
class SelfDistillation:
    """A term in h, the note `teacher_logprobs` less the policy's log-probability."""

    kind: Literal["opsd", "sdar", "opsd_released"]
    coef: float
    gate_beta: float

    def __call__(self, batch: Batch, hidden: Tensor, head: Head, weights: Tensor, temperature: float) -> Tensor:
        teacher = batch.note("teacher_logprobs")
        old = batch.note("old_logprobs") if "old_logprobs" in batch.rollouts[0].notes else None

        def objective(logprobs: Tensor) -> Tensor:
            gap = teacher - logprobs
            if self.kind == "opsd":
                # The ratio carries gradient even where it is 1: with it, the gradient is reverse KL's.
                ratio = (logprobs - (logprobs.detach() if old is None else old)).clamp(max=10).exp()
                gap = gap.clamp(max=20)
                return ratio * (gap.expm1() - gap)
            return gap * (torch.sigmoid(self.gate_beta * gap.detach()) if self.kind == "sdar" else 0.5)

        return self.coef * opdkern.linear_token_loss(
            hidden, head, batch.tokens, objective, temperature=temperature, weights=weights, reduction="sum"
        )


class Imitation:
    """Cross-entropy on the responses as they are."""

    def annotate(self, rollouts: Sequence[Rollout]) -> Sequence[Rollout]:
        return rollouts

    def loss(self, batch: Batch, hidden: Tensor, head: Head, weights: Tensor) -> tuple[Tensor, Stats]:
        return opdkern.linear_token_loss(hidden, head, batch.tokens, torch.neg, weights=weights, reduction="sum"), {}
