"""What the trainer sees of an episode."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Turn:
    message: str
    skills: str
    response: str
    action: str
    valid: bool


@dataclass(frozen=True)
class Failure:
    kind: str  # "raised", "timeout", "died" or "diverged"
    cause: str  # one line
    detail: str = ""  # the traceback, or the last that the worker printed

    def __str__(self) -> str:
        return f"{self.cause}\n{self.detail}".strip()


@dataclass(eq=False)
class Episode:
    task: str
    category: str = ""
    message: str = ""  # the user message to answer next
    skills: str = ""  # the teacher's hints for that message
    turns: list[Turn] = field(default_factory=list)
    done: bool = False
    score: float = 0.0
    reward: float = 0.0
    failure: Failure | None = None  # if set, the outcome means nothing: do not train on it

    @property
    def success(self) -> bool:
        return self.score == 1


def check_failures(episodes: Sequence[Episode], limit: float = 0.5) -> None:
    """Raise, with the commonest cause, if more than this share of the episodes failed."""
    failures = [episode.failure for episode in episodes if episode.failure]
    if len(failures) > limit * len(episodes):
        cause, count = Counter(failure.cause for failure in failures).most_common(1)[0]
        example = next(failure for failure in failures if failure.cause == cause)
        raise RuntimeError(f"{len(failures)} of {len(episodes)} episodes failed, {count} of them with: {example}")
