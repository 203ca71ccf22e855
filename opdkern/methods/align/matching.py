"""From the student's and the teacher's responses to matched turns."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import opdkern
from opdkern.methods.align.turns import PlayedTurn, trajectory_lengths

Embed = Callable[[Sequence[str]], Tensor]  # texts -> unit vectors
ActionPairs = Sequence[tuple[str, str]]  # the teacher's action, then the student's
ActionRule = Callable[[ActionPairs], list[bool]]


class Decision(NamedTuple):
    """An empty string is a missing part."""

    thinking: str
    action: str


def parse_decision(response: str) -> Decision:
    """Looser than an environment's parser, which also judges the format."""

    def content(*tags: str) -> str:
        blocks = (re.search(rf"<{tag}(?:\s[^>]*)?>(.*?)</{tag}\s*>", response, re.DOTALL | re.I) for tag in tags)
        return next((block[1].strip() for block in blocks if block), "")

    return Decision(content("think"), content("action", "search", "answer"))


def filter_actions(pairs: ActionPairs, similarity: Tensor, threshold: float, rule: ActionRule) -> Tensor:
    """Which pairs of actions are present, similar and in agreement by the environment's rule."""
    allowed = [all(pair) and agrees for pair, agrees in zip(pairs, rule(pairs), strict=True)]
    return (similarity >= threshold) & torch.tensor(allowed, dtype=torch.bool, device=similarity.device)


@dataclass(frozen=True)
class Matcher:
    embed: Embed
    action_rule: ActionRule
    action_threshold: float | None
    options: Mapping[str, Any]  # of `match_turns`

    def __call__(self, turns: Sequence[PlayedTurn]) -> opdkern.Matches:
        student = [parse_decision(turn.student_text) for turn in turns]
        teacher = [parse_decision(turn.teacher_text) for turn in turns]
        thoughts = [decision.thinking for decision in student + teacher]
        student_vectors, teacher_vectors = self.embed(thoughts).chunk(2)
        student_valid, teacher_valid = torch.tensor(list(map(bool, thoughts)), device=student_vectors.device).chunk(2)

        def keep(sources: Tensor, targets: Tensor) -> Tensor:
            assert self.action_threshold is not None
            offered, taken = (
                [teacher[v].action for v in sources.tolist()],
                [student[u].action for u in targets.tolist()],
            )
            vectors = self.embed(offered + taken)
            similarity = (vectors[: len(offered)] * vectors[len(offered) :]).sum(1)
            pairs = list(zip(offered, taken, strict=True))
            # Rounding can leave the cosine of equal texts just under a threshold of 1.
            similarity[[first == second for first, second in pairs]] = 1
            return filter_actions(pairs, similarity, self.action_threshold, self.action_rule)

        return opdkern.match_turns(
            student_vectors,
            teacher_vectors,
            trajectory_lengths(turns),
            student_valid=student_valid,
            teacher_valid=teacher_valid,
            keep=None if self.action_threshold is None else keep,
            **self.options,
        )
