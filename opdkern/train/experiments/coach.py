"""LLM-as-a-Coach, context distillation without a coach, and GRPO on the coach's scores."""

import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice
from statistics import fmean

from opdkern.methods.coach import CoachedOPD, Review, RubricGRPO
from opdkern.methods.policy import PolicyLoss
from opdkern.rollout import LanguageModel, LocalTeacher, Rollout, ranks
from opdkern.rollout.chat_cache import CachedChat
from opdkern.rollout.teacher import AnyTeacher
from opdkern.tasks.prompts import Prompt, shuffled_batches
from opdkern.train.config import Config
from opdkern.train.data import encode_rows, read_data, read_rows
from opdkern.train.evaluation import Evaluation, describe_responses, held_out_kl
from opdkern.train.experiments import coach_clients
from opdkern.train.experiments.base import PromptExperiment
from opdkern.train.experiments.coach_feedback import Feedback, outcome_metrics
from opdkern.train.folder import RunFolder
from opdkern.train.teachers import distillation
from opdkern.train.vocabulary import load_vocabulary


class CoachExperiment(PromptExperiment):
    def __init__(self, config: Config) -> None:
        _refuse_idle_settings(config)
        kind, (rows, eval_rows) = config.feedback.kind, read_data(config)
        general = read_rows(config, "general.data") if config.general.data else []
        vocabulary = load_vocabulary(config)
        self.feedback = Feedback(config, vocabulary, rows + eval_rows)
        earlier = coach_clients.earlier_replies(config)
        general = general and encode_rows(config, vocabulary, general, "general.data")
        if reviewer := self.feedback.reviewer or self.feedback.grader:
            coach_clients.check_client(config, reviewer)
        self.has_coach = reviewer is not None
        super().__init__(config, vocabulary, rows, eval_rows)

        self._general_batches = None
        if general:
            held_out = {prompt.ids for prompt in self.held_out}
            if not (general := [prompt for prompt in general if prompt.ids not in held_out]):
                raise ValueError(f"every prompt in general.data {config.general.data!r} is held out")
            size = max(1, round(config.general.ratio * config.batch_size))
            self._general_batches = shuffled_batches(general, size, config.seed)
        if self.has_coach:
            client = coach_clients.open_client(config, lambda: self._initial_student)
            self.feedback.chat = CachedChat(client, coach_clients.identity(config), earlier)

        self.teacher: AnyTeacher | None = None
        self._anchor = distillation(config, self._initial_student) if general else None
        if kind == "score":
            reference = (
                LocalTeacher(self._initial_student, config.micro_batch_tokens) if config.policy.kl_coef else None
            )
            self.method = RubricGRPO(PolicyLoss(config.sampling.temperature, **asdict(config.policy)), reference)
        elif config.feedback.refresh_every:
            self._refresh()
        else:
            self._learn_from(self.pair.teacher or self._initial_student)

        source = f"{config.coach.model or 'its first self'} as coach" if self.feedback.reviewer else "no coach"
        self.description = (
            f"{config.student} learns from {kind}, with {source}\n"
            f"{len(self.prompts)} prompts and {len(self.held_out)} held out"
        )

    def start(self, folder: RunFolder, steps_done: int = 0) -> None:
        super().start(folder, steps_done)
        if self._general_batches:
            self._general_batches = islice(self._general_batches, steps_done, None)
        if self.has_coach:
            self.feedback.chat.keep_in(folder.path / coach_clients.REPLIES)

    def sample(self, step: int, seed: int) -> list[Rollout]:
        # Here and not after a step, whose evaluation would then measure the student against itself.
        if (every := self.config.feedback.refresh_every) and step > 1 and (step - 1) % every == 0:
            self._refresh()
        feedback, size = self.feedback, self.config.sampling.batch_size * ranks.size()
        sent = feedback.chat.sent if feedback.reviewer else 0
        prompts = self._repeated(sorted(next(self._batches), key=lambda prompt: len(prompt.ids)))
        # The coach gets each decoding batch at once, and reviews it while the next ones are sampled.
        rollouts, pending, coach_time = [], [], 0.0
        for start in range(0, len(prompts), size):
            rollouts += self.sampler.sample(prompts[start : start + size], seed + start)
            asked = time.perf_counter()
            pending += feedback.ask(rollouts[start:], feedback.reviewer)
            coach_time += time.perf_counter() - asked
        general = []
        if self._general_batches:
            general = self.sampler.sample(self._repeated(next(self._general_batches)), seed + len(prompts))

        asked = time.perf_counter()
        outcomes = feedback.attach(rollouts, pending)
        self._metrics = outcome_metrics(outcomes)
        if feedback.reviewer:
            self._metrics["coach/requests"] = feedback.chat.sent - sent
            self._metrics["time/coach"] = coach_time + time.perf_counter() - asked
            self.folder.log("advice", step, map(feedback.row, outcomes))
        return [*(outcome.rollout for outcome in outcomes), *general]

    def finish_step(self, step: int) -> dict[str, float]:
        return self._metrics

    def evaluate(self, seed: int) -> Evaluation | None:
        """The student answers without any context, as it will in use."""
        if not self.held_out:
            return None
        feedback, rollouts = self.feedback, self.sampler.sample(self.held_out, seed)
        grades = feedback.ask(rollouts, feedback.grader)
        evaluation = describe_responses(self.pair, rollouts)
        evaluation.headline["Tokens an answer"] = f"{evaluation.metrics['eval/response_length']:.1f}"
        if self.teacher is not None:
            outcomes = feedback.attach(rollouts, feedback.ask(rollouts, feedback.reviewer))
            if taught := [outcome.rollout for outcome in outcomes if outcome.problem is None]:
                evaluation = held_out_kl(self.pair, self.teacher, taught, self.config.micro_batch_tokens) | evaluation
        return _graded(evaluation, feedback.reviews(grades, feedback.grader)) if feedback.grader else evaluation

    def close(self) -> None:
        if self.has_coach:
            self.feedback.chat.close()

    @cached_property
    def _initial_student(self) -> LanguageModel:
        """One frozen copy for all who need it: teacher, coach, general prompts and KL penalty."""
        return self.pair.student.frozen_copy()

    def _refresh(self) -> None:
        self.snapshot = self.pair.student.frozen_copy()
        self._learn_from(self.snapshot)

    def _learn_from(self, teacher: AnyTeacher) -> None:
        self.teacher = teacher
        self.method = CoachedOPD(distillation(self.config, teacher), self._anchor)

    def _repeated(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        return [prompt for prompt in prompts for _ in range(self.config.samples_per_prompt)]


def _graded(evaluation: Evaluation, reviews: Sequence[Review]) -> Evaluation:
    samples = [sample | {"score": review.score} for sample, review in zip(evaluation.samples, reviews, strict=True)]
    scores = [review.score for review in reviews if review.score is not None]
    metrics = {"eval/unscored": len(reviews) - len(scores), **({"eval/score": fmean(scores)} if scores else {})}
    shown = f"{fmean(scores):.2f} ({len(scores)} scored)" if scores else "none"
    return replace(evaluation, samples=samples) | Evaluation(metrics, [], {"Coach's score out of 10": shown})


def _refuse_idle_settings(config: Config) -> None:
    kind, evaluates = config.feedback.kind, config.eval.prompts > 0
    teaching = ["teacher", "feedback.max_tokens", "feedback.refresh_every", "templates.teacher", "general."]
    divergence = ["loss.kind", "loss.temperature", "loss.top_k", "loss.approximate"]
    for names, idle, reason in (
        (["policy.clip", "policy.dual_clip"], True, "each batch makes one update"),
        (["policy."], kind != "score", f"feedback.kind is {kind}"),
        ([*teaching, *divergence], kind == "score", "feedback.kind is score"),
        (["feedback.context", "feedback.placement"], kind != "context", f"feedback.kind is {kind}"),
        (["templates.advice"], kind not in ("experience", "category"), f"feedback.kind is {kind}"),
        (["coach.", "templates.score"], kind == "context", "feedback.kind is context"),
        (["coach."], kind == "rubrics" and not evaluates, "feedback.kind is rubrics and evaluation is off"),
        (["templates.score"], kind not in ("score", "critique") and not evaluates, "evaluation is off"),
        (["templates.teacher"], config.feedback.placement == "system", "feedback.placement is system"),
        (["general.ratio"], config.general.data is None, "general.data is not set"),
    ):
        if idle:
            config.refuse_changes(names, reason)
    if config.teacher and config.feedback.refresh_every:
        raise ValueError("feedback.refresh_every makes the student its own teacher, so teacher must be null")
    if kind == "score" and config.samples_per_prompt < 2:
        raise ValueError("feedback.kind score compares responses to one prompt: set samples_per_prompt to 2 or more")


build = CoachExperiment
