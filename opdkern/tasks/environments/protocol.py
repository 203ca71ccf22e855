"""What an environment implements, and the defaults that it inherits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random

from .parsing import parse_action


@dataclass(frozen=True)
class Observation:
    text: str
    actions: Sequence[str] = ()  # shown to the model; nothing enforces them
    done: bool = False
    score: float = 0.0  # from 0 to 1; an episode that ends on 1 is a success

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or isinstance(self.actions, str):
            raise TypeError(f"an observation takes a string and a list of strings, got {self.text!r}, {self.actions!r}")
        if not 0 <= self.score <= 1:
            raise ValueError(f"an observation's score must be from 0 to 1, got {self.score!r}")


class Environment(ABC):
    """Plays one episode at a time. The constructor's arguments are the recipe's options."""

    role = "You are playing a text game."
    request = "Reason inside <think></think>, then give one action inside <action></action>."
    goal = ""  # set it in reset() to repeat the task in every message
    max_turns = 50
    history = 2  # past turns shown in a message
    notes: Mapping[str, str] = {}  # skill notes by topic; "general" is always given
    worked_examples: Sequence[str] = ()  # what the option `examples: N` picks from
    examples: Sequence[str] = ()  # those in use
    fallback_chars = 30
    success_reward = 10.0

    @abstractmethod
    def tasks(self, split: str) -> Sequence[str]:
        """The task ids of "train" or "eval"."""

    @abstractmethod
    def reset(self, task: str) -> Observation:
        """Start an episode. The same task and actions must give the same observations, in any process."""

    @abstractmethod
    def step(self, action: str) -> Observation:
        """Play an action, which may be any text at all."""

    def category(self, task: str) -> str:
        """The group under which the task's results are reported."""
        return ""

    def topics(self, category: str, message: str) -> Sequence[str]:
        """Which notes follow the general one in this turn's skill text."""
        return [category]

    def parse(self, response: str) -> tuple[str, bool]:
        """The action to play, and whether the response kept the format."""
        return parse_action(response, self.fallback_chars)

    def reward(self, score: float) -> float:
        """The reward of an episode that ended on this score."""
        return self.success_reward if score == 1 else 0.0

    def actions_agree(self, teacher_action: str, student_action: str) -> bool:
        """A rule that the action filter applies besides its similarity threshold."""
        return True

    def demonstrate(self, error_rate: float, rng: Random) -> str:
        """A scripted response to the current observation."""
        raise NotImplementedError(f"{type(self).__name__} has no scripted player")

    def message(self, past: Sequence[tuple[str, str]], now: Observation) -> str:
        """The turn's user message, given every earlier (observation, action) pair."""
        window = self.window(past)
        lines = self.preamble()
        if self.goal and (window or self.goal not in now.text):
            lines.append(f"Task: {self.goal}")
        if window:
            lines.append(f"Steps taken: {len(past)}. The latest:")
            for number, (text, action) in window:
                lines += [f"Observation {number}: {text}", f"Action {number}: {action}"]
        lines.append(f"Now, at step {len(past) + 1}: {now.text}" if window else now.text)
        if now.actions:
            lines.append(f"Actions: {' | '.join(now.actions)}")
        return "\n".join([*lines, self.request])

    def preamble(self) -> list[str]:
        """The lines that open every message."""
        examples = [f"\nExample:\n{example}" for example in self.examples]
        return [self.role, *examples, "\nYour turn:"] if examples else [self.role]

    def window(self, past: Sequence[tuple[str, str]]) -> list[tuple[int, tuple[str, str]]]:
        """The last `history` pairs, with their step numbers."""
        return list(enumerate(past, 1))[max(0, len(past) - self.history) :]
