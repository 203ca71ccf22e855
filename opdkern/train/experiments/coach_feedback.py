"""Give each rollout its feedback: a coach's review, its rubrics or a fixed context."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import jinja2

from opdkern.methods.coach import Coached, FailureWatch, Review, Reviewer, TeacherPrompts
from opdkern.methods.coach.templates import GENERAL_RUBRICS, quote
from opdkern.rollout import Rollout, ranks
from opdkern.rollout.chat import Reply
from opdkern.rollout.chat_cache import CachedChat
from opdkern.tasks.guidance import Context, as_context, rubrics_of
from opdkern.tasks.prompts import Prompt
from opdkern.train.config import Config
from opdkern.train.experiments.coach_files import load_context, load_reviewer, load_teacher_template
from opdkern.train.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    rollout: Coached
    taught: str  # the text that the teacher saw
    shortened: bool
    problem: str | None  # why nothing is learnt from this rollout


class Feedback:
    """Construction checks the files and the rows. `chat` is set later, since opening it may load weights."""

    chat: CachedChat

    def __init__(self, config: Config, vocabulary: Vocabulary, rows: Sequence[Prompt]) -> None:
        self.kind, self.tokenizer = config.feedback.kind, vocabulary.encoder.tokenizer
        self.reviewer = None if self.kind in ("rubrics", "context") else load_reviewer(config, self.kind)
        # Evaluation asks every variant's coach the same question, so that their scores can be compared.
        self.grader = load_reviewer(config, "score") if self.kind != "context" and config.eval.prompts else None
        self.served = config.coach.url is not None
        self.watch = FailureWatch(config.coach.max_failures)
        self.shared_context = load_context(config)
        if self.kind != "score":
            template, limit = load_teacher_template(config), config.feedback.max_tokens
            self.teacher_prompts = TeacherPrompts(vocabulary.encoder, template, limit, vocabulary.context)
        if self.kind == "context":
            self._check_contexts(rows, config)
        elif bare := sum(not rubrics_of(row) for row in rows):
            hint = "`opdkern rubrics` writes specific ones"
            logger.warning("%d of %d prompts have no rubrics and get general ones; %s.", bare, len(rows), hint)

    def ask(self, rollouts: Sequence[Rollout], reviewer: Reviewer | None) -> list[Future[Reply]]:
        """Starts the reviews. A server gets them from rank 0, and works on them while the caller goes on."""
        if reviewer is None or (self.served and ranks.index() > 0):
            return []
        return self.chat.submit(
            [reviewer.request(r.prompt.messages, r.text(self.tokenizer), _rubrics(r.prompt)) for r in rollouts]
        )

    def reviews(self, pending: Sequence[Future[Reply]], reviewer: Reviewer) -> list[Review]:
        return ranks.on_first(lambda: self.watch.collect(reviewer.read(future.result()) for future in pending))

    def attach(self, rollouts: Sequence[Rollout], pending: Sequence[Future[Reply]]) -> list[Outcome]:
        reviews = self.reviews(pending, self.reviewer) if self.reviewer else [Review()] * len(rollouts)
        return [self._outcome(rollout, review) for rollout, review in zip(rollouts, reviews, strict=True)]

    def row(self, outcome: Outcome) -> dict[str, Any]:
        rollout = outcome.rollout
        return {
            "prompt": rollout.prompt.messages[-1]["content"],
            "response": rollout.text(self.tokenizer),
            "score": rollout.score,
            "advice": outcome.taught,
            "dropped": outcome.problem,
        }

    def _check_contexts(self, rows: Sequence[Prompt], config: Config) -> None:
        """Tries each fixed context on its shortest prompt. A longer one that leaves no room is dropped and counted."""
        by_length = sorted(rows, key=lambda row: -len(str(row.messages)))
        tried, cramped, shortened = {str(self._context(row)): row for row in by_length}.values(), [], 0
        for row in tried:
            if not (context := self._context(row)):
                raise ValueError(f"{row.place}: the row has no 'context', and feedback.context is not set")
            try:
                ids, text = self.teacher_prompts(row.messages, context, config.sampling.max_tokens)
            except (ValueError, jinja2.TemplateError) as error:
                raise ValueError(f"{row.place}: with its context, {error}") from None
            cramped += [] if ids else [row.place]
            shortened += bool(text) and text != context
        if cramped and (config.prompts.overlong == "error" or len(cramped) == len(tried)):
            raise ValueError(f"{cramped[0]}: with its context and a response, it is too long for the models")
        if shortened:
            limits = "feedback.max_tokens or the models' context length"
            logger.warning("%d of %d contexts lose their end to %s.", shortened, len(tried), limits)

    def _context(self, prompt: Prompt) -> Context:
        if self.kind == "rubrics":
            return _rubrics(prompt)
        return as_context(prompt.fields.get("context"), prompt.place) or self.shared_context

    def _outcome(self, rollout: Rollout, review: Review) -> Outcome:
        ids: tuple[int, ...] = ()
        taught, shortened, problem = "", False, review.problem
        if self.kind != "score" and problem is None:
            context = quote(review.advice) if self.reviewer else self._context(rollout.prompt)
            ids, taught = self.teacher_prompts(rollout.prompt.messages, context, len(rollout.response))
            shortened = bool(taught) and taught != context
            problem = None if ids else "no room for the advice in the models' context"
        coached = Coached(**vars(replace(rollout, teacher_prompt=ids or None)), score=review.score)
        return Outcome(coached, taught, shortened, problem)


def outcome_metrics(outcomes: Sequence[Outcome]) -> dict[str, float]:
    counts = {
        "feedback/dropped": sum(outcome.problem is not None for outcome in outcomes),
        "feedback/shortened": sum(outcome.shortened for outcome in outcomes),
    }
    scores = [outcome.rollout.score for outcome in outcomes if outcome.rollout.score is not None]
    return counts | ({"reward": fmean(scores)} if scores else {})


def _rubrics(prompt: Prompt) -> str:
    return rubrics_of(prompt) or GENERAL_RUBRICS
