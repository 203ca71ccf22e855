"""Learn from coached rollouts: distil the advised teacher or, as the baseline, reinforce the coach's score."""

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
class Coached(Rollout):
    """A rollout after its feedback. It has a `teacher_prompt` only if that held something to teach."""

    score: float | None = None


@dataclass(frozen=True)
class CoachedOPD:
    """Distils `advised` on coached rollouts, and `general` on any others, which keep the policy near its start."""

    advised: Method
    general: Method | None = None

    def annotate(self, rollouts: Sequence[Rollout]) -> Sequence[Rollout]:
        taught = self.advised.annotate([r for r in rollouts if r.teacher_prompt is not None])
        others = [r for r in rollouts if not isinstance(r, Coached)]
        return [*taught, *(self.general.annotate(others) if self.general else ())]

    def loss(self, batch: Batch, hidden: Tensor, head: Head, weights: Tensor) -> tuple[Tensor, Stats]:
        # A micro-batch holds rollouts of one class.
        method = self.advised if isinstance(batch.rollouts[0], Coached) else self.general
        assert method is not None
        return method.loss(batch, hidden, head, weights)


@dataclass(frozen=True)
class RubricGRPO:
    """GRPO with the coach's score as the reward. `reference` is needed only for a KL penalty."""

    policy_loss: PolicyLoss
    reference: Teacher | None = None

    def annotate(self, rollouts: Sequence[Rollout]) -> Sequence[Rollout]:
        scored = [(r, r.score) for r in rollouts if isinstance(r, Coached) and r.score is not None]
        # A response whose siblings all went unscored has nothing to be compared with.
        sizes = Counter(rollout.prompt.ids for rollout, _ in scored)
        scored = [(rollout, score) for rollout, score in scored if sizes[rollout.prompt.ids] > 1]
        if not scored:
            return []
        numbers = {ids: number for number, ids in enumerate(sizes)}
        groups = torch.tensor([numbers[rollout.prompt.ids] for rollout, _ in scored])
        advantages = opdkern.group_advantages(torch.tensor([score for _, score in scored]), groups)
        kept = [
            r.with_notes(advantages=a.expand(len(r.response))) for (r, _), a in zip(scored, advantages, strict=True)
        ]
        if self.reference is None:
            return kept
        logprobs = self.reference.logprobs(kept, self.policy_loss.temperature)
        return [rollout.with_notes(ref_logprobs=values) for rollout, values in zip(kept, logprobs, strict=True)]

    def loss(self, batch: Batch, hidden: Tensor, head: Head, weights: Tensor) -> tuple[Tensor, Stats]:
        loss, stats = self.policy_loss(batch, hidden, head, weights)
        logged = "entropy", "ref_kl", "sampler_gap", "importance_weights"
        return loss, {name: stats[name] for name in logged if name in stats}
