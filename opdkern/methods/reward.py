"""Learn from a grader: GRPO alone, or added to distillation."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import opdkern
from opdkern import Head
from opdkern.methods.base import Method, Stats
from opdkern.methods.policy import PolicyLoss
from opdkern.rollout import Batch, Rollout, Teacher


@dataclass(frozen=True)
class GRPO:
    """The reward is each rollout's `grade`. `reference` is needed only for a KL penalty."""

    policy_loss: PolicyLoss
    reference: Teacher | None = None
    normalize_std: bool = True

    def annotate(self, rollouts: Sequence[Rollout]) -> Sequence[Rollout]:
        """A rollout with no grade, or with no graded sibling to be compared with, gets the advantage 0."""
        sizes = Counter(rollout.prompt.ids for rollout in rollouts if rollout.grade is not None)
        groups = {ids: number for number, (ids, size) in enumerate(sizes.items()) if size > 1}
        places = [place for place, r in enumerate(rollouts) if r.grade is not None and r.prompt.ids in groups]
        advantages = torch.zeros(len(rollouts))
        if places:
            advantages[places] = opdkern.group_advantages(
                torch.tensor([rollouts[place].grade for place in places]),
                torch.tensor([groups[rollouts[place].prompt.ids] for place in places]),
                normalize_std=self.normalize_std,
            )
        noted = [r.with_notes(advantages=a.expand(len(r.response))) for r, a in zip(rollouts, advantages, strict=True)]
        if self.reference is None:
            return noted
        logprobs = self.reference.logprobs(noted, self.policy_loss.temperature)
        return [rollout.with_notes(ref_logprobs=values) for rollout, values in zip(noted, logprobs, strict=True)]

    def loss(self, batch: Batch, hidden: Tensor, head: Head, weights: Tensor) -> tuple[Tensor, Stats]:
        loss, stats = self.policy_loss(batch, hidden, head, weights)
        # With one update per batch the policy ratio is 1, so the PPO statistics say nothing.
        kept = ("entropy", "ref_kl", "sampler_gap", "importance_weights")
        logged = {name: stats[name] for name in kept if name in stats}
        return loss, logged | {"reward_advantages": batch.note("advantages")}


@dataclass(frozen=True)
class Rewarded:
    """The loss of `distillation`, plus `weight` times that of `grpo` on the same tokens."""

    distillation: Method
    grpo: GRPO
    weight: float

    def annotate(self, rollouts: Sequence[Rollout]) -> Sequence[Rollout]:
        return self.grpo.annotate(self.distillation.annotate(rollouts))

    def loss(self, batch: Batch, hidden: Tensor, head: Head, weights: Tensor) -> tuple[Tensor, Stats]:
        taught, stats = self.distillation.loss(batch, hidden, head, weights)
        rewarded, reward_stats = self.grpo.loss(batch, hidden, head, weights)
        return taught + self.weight * rewarded, reward_stats | stats
