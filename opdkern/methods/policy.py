"""The policy-gradient loss that GRPO and AlignOPSD share."""

from dataclasses import dataclass

from torch import Tensor

import opdkern
from opdkern import Head
from opdkern.methods.base import Stats
from opdkern.methods.correction import importance_options, importance_stats, sampler_gap
from opdkern.rollout import Batch


@dataclass(frozen=True)
class PolicyLoss:
    """PPO on the note `advantages`, and on `old_logprobs` and `ref_logprobs` where the rollouts have them."""

    temperature: float  # the sampler's, so that the policy trained is the one that was sampled
    clip: float
    dual_clip: float | None
    kl_coef: float
    entropy_coef: float

    def __call__(self, batch: Batch, hidden: Tensor, head: Head, weights: Tensor) -> tuple[Tensor, Stats]:
        notes = batch.rollouts[0].notes
        importance = importance_options(batch)
        loss, stats = opdkern.linear_policy_loss(
            hidden,
            head,
            batch.tokens,
            advantages=batch.note("advantages"),
            old_logprobs=batch.note("old_logprobs") if "old_logprobs" in notes else None,
            ref_logprobs=batch.note("ref_logprobs") if "ref_logprobs" in notes else None,
            weights=weights,
            reduction="sum",
            return_stats=True,
            **importance,
            **vars(self),
        )
        before = batch.note("old_logprobs") if "old_logprobs" in notes else stats["logprobs"]
        stats |= importance_stats(before, importance)
        return loss, stats | sampler_gap(batch, hidden, head, before, self.temperature, self.temperature)
