"""What a step's credit assignment found."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from opdkern import Matches
from opdkern.methods.align.turns import PlayedTurn


@dataclass
class Credit:
    """Tensors have an entry for each of `turns`, which are sorted by position, unless they say otherwise."""

    turns: Sequence[PlayedTurn]
    tokens: Tensor
    advantage: Tensor  # the turn's trajectory's
    residual: Tensor
    matches: Matches | None = None
    allocation: dict[str, Tensor] = field(default_factory=dict)  # the statistics of `span_credit`
    plain_gaps: Tensor | None = None  # like `gaps`, for each token of the turns that were scored
    gaps: Tensor | None = None
    scored: Tensor | None = None  # whether the teacher's scores could move the turn's weight
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - started

    def spans(self) -> list[range]:
        """The turns of each span. Without cuts, a trajectory is one span."""
        cuts = self.allocation["cuts"].tolist() if "cuts" in self.allocation else [0] * len(self.turns)
        starts = [u for u, turn in enumerate(self.turns) if cuts[u] or turn.position[2] == 0]
        return list(map(range, starts, [*starts[1:], len(self.turns)]))
