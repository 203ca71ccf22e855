"""A turn as a training row, and the prompts that student and teacher read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from opdkern.rollout import Rollout
from opdkern.tasks.encoding import PromptEncoder
from opdkern.tasks.environments import Episode
from opdkern.tasks.prompts import Prompt

HINT_HEADER = "[Privileged Skill Information]"


@dataclass(frozen=True, kw_only=True)
class PlayedTurn(Rollout):
    position: tuple[int, int, int]  # the task's and the episode's places in the batch, and the turn's in the episode
    reward: float  # the whole episode's
    valid: bool  # whether the response kept the format
    student_text: str
    teacher_text: str = ""  # the teacher's own response to `teacher_prompt`


def trajectory_lengths(turns: Sequence[PlayedTurn]) -> list[list[int]]:
    """The ops' `lengths`, for turns sorted by position."""
    tasks = groupby(turns, lambda turn: turn.position[0])
    return [list(Counter(turn.position[1] for turn in task).values()) for _, task in tasks]


@dataclass(frozen=True)
class TurnPrompts:
    encoder: PromptEncoder
    max_tokens: int
    cut_overlong: bool

    def student(self, episode: Episode) -> Prompt:
        """The episode's next turn, as a fresh chat."""
        messages = [{"role": "user", "content": episode.message}]
        ids, place = self.encoder(messages), f"task {episode.task!r}, turn {len(episode.turns) + 1}"
        if len(ids) > self.max_tokens and not self.cut_overlong:
            raise ValueError(
                f"{place}: the prompt has {len(ids)} tokens and the limit is {self.max_tokens} (prompts.max_tokens, "
                "or the model's context less the longest response); raise it, lower the environment's history, "
                "or set agent.overlong to cut"
            )
        return Prompt(messages, place, ids[-self.max_tokens :])

    def hints(self, skills: str) -> tuple[int, ...]:
        return self.encoder.text(f"{HINT_HEADER}\n{skills}\n\n")

    def teacher(self, prompt: Prompt, hints: tuple[int, ...]) -> tuple[int, ...]:
        """The hints come first, so that they are what overflow removes."""
        return (hints + prompt.ids)[-self.max_tokens :]
