"""On-policy distillation: match a frozen teacher on the student's own samples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import opdkern
from opdkern import Head
from opdkern.methods.base import Stats
from opdkern.methods.correction import importance_options, importance_stats, sampler_gap
from opdkern.rollout import Batch, LanguageModel, Rollout, Teacher
from opdkern.rollout.vllm_teacher import ServedTeacher


class ExactOPD:
    """A divergence between the two whole next-token distributions. `options` go to `linear_divergence`."""

    def __init__(self, teacher: LanguageModel, *, sampling_temperature: float | None = None, **options: Any) -> None:
        self.teacher = teacher
        self.sampling_temperature = sampling_temperature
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
        logprobs, temperature = stats.pop("logprobs"), self.options.get("temperature", 1.0)
        stats["raw_advantages"] = stats.pop("teacher_logprobs") - logprobs
        return loss, stats | sampler_gap(batch, hidden, head, logprobs, temperature, self.sampling_temperature)


class TopKOPD:
    """A divergence from what a served teacher lists. `options` go to `linear_top_k_divergence`."""

    def __init__(self, teacher: ServedTeacher, *, sampling_temperature: float | None = None, **options: Any) -> None:
        self.teacher = teacher
        self.sampling_temperature = sampling_temperature
        self.options = options

    def annotate(self, rollouts: Sequence[Rollout]) -> Sequence[Rollout]:
        scores = self.teacher.scores(rollouts, self.teacher.top_k)
        return [
            rollout.with_notes(teacher_logprobs=own, teacher_top_ids=ids, teacher_top_logprobs=logprobs)
            for rollout, (own, ids, logprobs) in zip(rollouts, scores, strict=True)
        ]

    def loss(self, batch: Batch, hidden: Tensor, head: Head, weights: Tensor) -> tuple[Tensor, Stats]:
        top = batch.note("teacher_top_ids"), batch.note("teacher_top_logprobs")
        loss, stats = opdkern.linear_top_k_divergence(
            hidden, head, *top, weights=weights, reduction="sum", return_stats=True, tokens=batch.tokens, **self.options
        )
        logprobs = stats.pop("logprobs")
        stats["raw_advantages"] = batch.note("teacher_logprobs") - logprobs
        return loss, stats | sampler_gap(batch, hidden, head, logprobs, 1.0, self.sampling_temperature)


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
        importance = importance_options(batch, self.sampling_temperature != self.temperature)
        loss, stats = opdkern.linear_opd_loss(
            hidden,
            head,
            batch.tokens,
            teacher_logprobs=batch.note("teacher_logprobs"),
            temperature=self.temperature,
            weights=weights,
            reduction="sum",
            return_stats=True,
            **importance,
            **self.options,
        )
        # With one update per batch the policy ratio is 1, so the PPO statistics say nothing.
        logged = {name: stats[name] for name in ("entropy", "advantages", "advantage_clip_fraction")}
        logged["raw_advantages"] = batch.note("teacher_logprobs") - stats["logprobs"]
        logged |= importance_stats(stats["logprobs"], importance)
        return loss, logged | sampler_gap(
            batch, hidden, head, stats["logprobs"], self.temperature, self.sampling_temperature
        )
