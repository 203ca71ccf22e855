"""From the `grader.*` settings to graded rollouts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opdkern.methods.coach import FailureWatch, Review
from opdkern.methods.coach.templates import GENERAL_RUBRICS
from opdkern.rollout import Rollout, ranks
from opdkern.rollout.chat import ChatClient
from opdkern.tasks.functions import FunctionGrader
from opdkern.tasks.graders import ExactGrader, MathGrader
from opdkern.tasks.guidance import rubrics_of
from opdkern.tasks.prompts import Prompt
from opdkern.train.config import Config
from opdkern.train.experiments import coach_clients
from opdkern.train.experiments.coach_files import load_reviewer

Responses = Sequence[tuple[Prompt, str, bool]]  # with whether each ended by itself
LOWEST_SCORE, HIGHEST_SCORE = 1, 10


class Grading:
    """Construction checks the grader against the rows, and loads no weights."""

    def __init__(self, config: Config, rows: Sequence[Prompt]) -> None:
        kind, function = config.grader.kind, config.grader.function
        self.judge = Judge(config, rows) if kind == "judge" else None
        self.rule: Any = None
        if kind and not self.judge:
            self.rule = FunctionGrader(function) if function else MathGrader() if kind == "math" else ExactGrader()
            self.rule.check(rows)

    def __call__(self, rollouts: Sequence[Rollout], tokenizer: Any) -> list[Rollout]:
        """The rollouts with their grades, or as they are if there is no grader. All ranks call it together."""
        if not (self.judge or self.rule):
            return list(rollouts)
        responses = [(rollout.prompt, rollout.text(tokenizer), rollout.stopped) for rollout in rollouts]
        grades = self.judge.grade(responses) if self.judge else ranks.spread(self._apply_rule, responses)
        return [replace(rollout, grade=grade) for rollout, grade in zip(rollouts, grades, strict=True)]

    def close(self) -> None:
        if self.judge:
            self.judge.close()

    def _apply_rule(self, responses: Responses) -> list[float | None]:
        return [self.rule(*response) for response in responses]


class Judge:
    """The coach's score against a row's rubrics, scaled to run from 0 to 1."""

    def __init__(self, config: Config, rows: Sequence[Prompt]) -> None:
        self.config, self.reviewer = config, load_reviewer(config, "score")
        self.watch = FailureWatch(config.coach.max_failures)
        self._client: ChatClient | None = None
        for row in rows:
            rubrics_of(row)
        coach_clients.check_client(config, self.reviewer)

    def grade(self, responses: Responses) -> list[float | None]:
        scores = (review.score for review in self.watch.collect(ranks.spread(self._review, responses)))
        return [None if score is None else (score - LOWEST_SCORE) / (HIGHEST_SCORE - LOWEST_SCORE) for score in scores]

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = None

    def _review(self, responses: Responses) -> list[Review]:
        self._client = self._client or coach_clients.open_client(self.config)
        requests = [
            self.reviewer.request(p.messages, text, rubrics_of(p) or GENERAL_RUBRICS) for p, text, _ in responses
        ]
        reviews = (self.reviewer.read(reply.result()) for reply in self._client.submit(requests))
        # A lone process need not wait on a dead server for the rest. Several must all fail together, in `grade`.
        return list(reviews) if ranks.size() > 1 else FailureWatch(self.watch.limit).collect(reviews)
