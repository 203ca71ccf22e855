"""A rollout, and what produces and scores one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Tensor

from opdkern.tasks.prompts import Prompt


@dataclass(frozen=True)
class Rollout:
    """One response to one prompt, as the ids that were sampled."""

    prompt: Prompt
    response: tuple[int, ...]  # includes the stop token, if there was one
    stopped: bool = True  # false when the length limit cut it off
    notes: Mapping[str, Tensor] = field(default_factory=dict)  # each holds one value per response token, on the CPU
    teacher_prompt: tuple[int, ...] | None = None  # what the teacher reads in place of the prompt's ids
    grade: float | None = None  # a grader's verdict, from 0 (wrong) to 1 (right)

    def with_notes(self, **notes: Tensor) -> "Rollout":
        return replace(self, notes={**self.notes, **notes})

    def for_teacher(self) -> "Rollout":
        """The same response ids, after the teacher's prompt."""
        if self.teacher_prompt is None:
            return self
        return replace(self, prompt=replace(self.prompt, ids=self.teacher_prompt), teacher_prompt=None)

    def text(self, tokenizer: Any) -> str:
        """The response without its stop token, for people and other models. Training never encodes it again."""
        return tokenizer.decode(list(self.response[:-1] if self.stopped else self.response))


@dataclass(frozen=True)
class Trace:
    """What the loss found on one trained rollout."""

    rollout: Rollout
    values: Mapping[str, Tensor]  # the method's per-token statistics, on the CPU


class Engine(Protocol):
    """Samples from the student. All ranks call `wake` and `sleep` together, and `sample` on their own."""

    def wake(self) -> None:
        """Take the student's current weights, and forget whatever came from older ones. Does nothing if awake."""

    def sample(self, prompts: Sequence[Prompt], seed: int, *, max_tokens: int, temperature: float) -> list[Rollout]:
        """As `Sampler.sample`. Temperature 0 is greedy."""

    def sleep(self) -> None:
        """Give memory back, since the weights are about to change. Does nothing if asleep."""

    def close(self) -> None: ...


class Sampler(Protocol):
    def sample(self, prompts: Sequence[Prompt], seed: int) -> list[Rollout]:
        """One rollout per prompt, in order, from the student's current weights, with the note `sampler_logprobs`."""


class Teacher(Protocol):
    def logprobs(self, rollouts: Sequence[Rollout], temperature: float) -> list[Tensor]:
        """The log-probability of each response token, one tensor per rollout."""
