"""A game that random weights win half the time. With equal rewards there would be no advantage, and nothing to time."""

from random import Random

from opdkern.tasks.environments.protocol import Observation
from opdkern.tasks.environments.trail import Trail


class Lottery(Trail):
    _luck = Random(0)

    def step(self, action: str) -> Observation:
        seen = super().step(action)
        return Observation(seen.text, done=True, score=self._luck.randint(0, 1)) if seen.done else seen
