"""The two jobs of a method."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from opdkern import Head
from opdkern.rollout import Batch, Rollout

Stats = dict[str, Tensor]


class Method(Protocol):
    def annotate(self, rollouts: Sequence[Rollout]) -> Sequence[Rollout]:
        """See the whole step, without gradient, and return the rollouts to train on with any notes attached."""

    def loss(self, batch: Batch, hidden: Tensor, head: Head, weights: Tensor) -> tuple[Tensor, Stats]:
        """A micro-batch's per-token losses, summed with `weights`, and values to log (per token, or their mean).

        The weights add up to one over the whole step, so a method never needs to know how the step was split.
        """
