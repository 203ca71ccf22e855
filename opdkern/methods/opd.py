"""On-policy distillation: match a frozen teacher on the student's own samples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import opdkern
from opdkern import Head
from opdkern.methods.base import Stats
from opdkern.rollout import Batch, LanguageModel, Rollout, Teacher


class ExactOPD:
    """A divergence between the two whole next-token distributions. `options` go to `linear_divergence`."""

    def __init__(self, teacher: LanguageModel, **options: Any) -> None:
        self.teacher = teacher
        self.options = options

    def annotate(self, rollouts: Sequence[Rollout]) -> Sequence[Rollout]:
        # The teacher runs in `loss`: a whole step's hidden states could take gigabytes.
        return rollouts

    def loss(self, batch: Batch, hidden: Tensor, head: Head, weights: Tensor) -> tuple[Tensor, Stats]:
        with torch.no_grad():
            target = self.teacher.hidden(batch.for_teacher())
        loss, stats = opdkern.linear_divergence(
            hidden,
            head,
            target,
            self.teacher.head,
            weights=weights,
            reduction="sum",
            return_stats=True,
            tokens=batch.tokens,
            **self.options,
        )
        stats["raw_advantages"] = stats.pop("teacher_logprobs") - stats.pop("logprobs")
        return loss, stats


class SampledOPD:
    """Reverse KL estimated from the sampled token alone. `options` go to `linear_opd_loss`."""

    def __init__(self, teacher: Teacher, *, temperature: float, sampling_temperature: float, **options: Any) -> None:
        self.teacher = teacher
        self.temperature = temperature
        self.sampling_temperature = sampling_temperature
        self.options = options

    def annotate(self, rollouts: Sequence[Rollout]) -> Sequence[Rollout]:
        scores = self.teacher.logprobs(rollouts, self.temperature)
        return [rollout.with_notes(teacher_logprobs=score) for rollout, score in zip(rollouts, scores, strict=True)]

    def loss(self, batch: Batch, hidden: Tensor, head: Head, weights: Tensor) -> tuple[Tensor, Stats]:
        sampler_logprobs = batch.note("sampler_logprobs")
        importance = None
        if self.sampling_temperature != self.temperature:
            # The estimate assumes tokens drawn from the distribution being trained, and these were not.
            with torch.no_grad():
                logprobs = opdkern.linear_logprobs(hidden, head, batch.tokens, temperature=self.temperature)
            importance = opdkern.rollout_weights(logprobs, sampler_logprobs)
        loss, stats = opdkern.linear_opd_loss(
            hidden,
            head,
            batch.tokens,
            teacher_logprobs=batch.note("teacher_logprobs"),
            importance_weights=importance,
            temperature=self.temperature,
            weights=weights,
            reduction="sum",
            return_stats=True,
            **self.options,
        )
        # With one update per batch the policy ratio is 1, so the PPO statistics say nothing.
        logged = {name: stats[name] for name in ("entropy", "advantages", "advantage_clip_fraction")}
        logged["raw_advantages"] = batch.note("teacher_logprobs") - stats["logprobs"]
        return loss, {**logged, "sampler_gap": (stats["logprobs"] - sampler_logprobs).abs()}
