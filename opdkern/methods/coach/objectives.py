"""Learn from coached rollouts: distil the advised teacher or, as the baseline, reinforce the coach's score."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from opdkern import Head
from opdkern.methods.base import Method, Stats
from opdkern.methods.reward import GRPO
from opdkern.rollout import Batch, Rollout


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


class RubricGRPO(GRPO):
    """GRPO with the coach's score as the reward. A response with no scored sibling is left out."""

    def annotate(self, rollouts: Sequence[Rollout]) -> Sequence[Rollout]:
        scored = [replace(r, grade=r.score) for r in rollouts if isinstance(r, Coached) and r.score is not None]
        sizes = Counter(rollout.prompt.ids for rollout in scored)
        compared = [rollout for rollout in scored if sizes[rollout.prompt.ids] > 1]
        # A score is not a verdict of right or wrong, which is how diagnostics read a grade.
        return [replace(rollout, grade=None) for rollout in super().annotate(compared)] if compared else []
