"""`opdkern eval`: one set of problems, or one environment, for several models in turn."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from opdkern.methods.align.play import Player
from opdkern.methods.align.turns import TurnPrompts
from opdkern.rollout import StudentSampler
from opdkern.tasks.environments import EnvironmentPool, check_failures
from opdkern.tasks.scores import Grades
from opdkern.train.config import Config
from opdkern.train.data import encode_rows, prompt_limit
from opdkern.train.engines import check_engine
from opdkern.train.evaluation import Evaluation
from opdkern.train.experiments.align_checks import split_tasks
from opdkern.train.experiments.align_records import evaluation_of
from opdkern.train.grading import Grading
from opdkern.train.hardware import choose_device
from opdkern.train.held_out import answer, by_problem, describe_answers, describe_grades
from opdkern.train.loading import load_part
from opdkern.train.measure.models import choose_problems, load_model, open_sampler, read_problems
from opdkern.train.measure.settings import EVAL_SETTINGS, EVERY_PROMPT, measure_config, read_settings
from opdkern.train.vocabulary import Vocabulary, load_vocabulary


@dataclass(frozen=True)
class Score:
    model: str
    grades: Grades
    evaluation: Evaluation  # with the metrics' names of training


class Benchmark(ABC):
    """Construction raises `ValueError` for bad input and loads no weights. Close it after use."""

    description: str

    def __init__(self, config: Config, models: Sequence[str]) -> None:
        self.config = config
        choose_device(config.device)
        check_engine(config)
        self.entries = [_entry(config, model) for model in models]

    def run(self) -> Iterator[Score]:
        """One model at a time is in memory."""
        for config, vocabulary in self.entries:
            model = load_model(config, "student", vocabulary)
            with open_sampler(config, vocabulary, model, vocabulary.eos_ids.values()) as sampler:
                grades, evaluation = self._measure(config, vocabulary, sampler)
            del model, sampler
            gc.collect()
            yield Score(config.student, by_problem(grades, config.eval.samples), evaluation)

    @abstractmethod
    def _measure(
        self, config: Config, vocabulary: Vocabulary, sampler: StudentSampler
    ) -> tuple[list[float | None], Evaluation]: ...

    @abstractmethod
    def close(self) -> None: ...


class PromptBenchmark(Benchmark):
    def __init__(self, config: Config, models: Sequence[str]) -> None:
        if config.grader.kind is None:
            raise ValueError("grader.kind is required: pass --grader.kind with math, exact, judge or function")
        rows = read_problems(config)
        self.grading = Grading(config, rows)
        super().__init__(config, models)
        self._key = "eval.data" if config.eval.data else "data"
        self.problems = choose_problems(*self.entries[0], rows)
        for entry in self.entries[1:]:  # a problem that is too long for one model is dropped for all
            self.problems = encode_rows(*entry, self.problems, self._key)
        self.description = f"{len(self.problems)} of {len(rows)} problems, graded by {config.grader.kind}"

    def _measure(
        self, config: Config, vocabulary: Vocabulary, sampler: StudentSampler
    ) -> tuple[list[float | None], Evaluation]:
        prompts, tokenizer = encode_rows(config, vocabulary, self.problems, self._key), vocabulary.encoder.tokenizer
        rollouts = self.grading(answer(config, sampler, prompts, config.step_seed(0)), tokenizer)
        return [rollout.grade for rollout in rollouts], describe_answers(config, tokenizer, rollouts)

    def close(self) -> None:
        self.grading.close()


class EnvironmentBenchmark(Benchmark):
    """An episode's grade is its success."""

    def __init__(self, config: Config, models: Sequence[str]) -> None:
        super().__init__(config, models)
        for entry in self.entries:
            prompt_limit(*entry)
        with ExitStack() as on_error:
            self.pool = on_error.enter_context(EnvironmentPool(**asdict(config.environment)))
            self.tasks = split_tasks(config, self.pool)[1]
            on_error.pop_all()
        self.description = f"{len(self.tasks)} tasks of {config.environment.name}, graded by success"

    def _measure(
        self, config: Config, vocabulary: Vocabulary, sampler: StudentSampler
    ) -> tuple[list[float | None], Evaluation]:
        prompts = TurnPrompts(vocabulary.encoder, prompt_limit(config, vocabulary), config.agent.overlong == "cut")
        tasks = [task for task in self.tasks for _ in range(config.eval.samples)]
        sampler = replace(sampler, temperature=temperature_of(config))
        played = Player(self.pool, prompts).play(tasks, sampler, config.step_seed(0))
        check_failures(list(played), limit=0.5)
        grades = [None if episode.failure else float(episode.success) for episode in played]
        return grades, describe_grades(config, grades) | evaluation_of(played)

    def close(self) -> None:
        self.pool.close()


def open_benchmark(recipe: str | Path | None = None, /, models: Sequence[str] = (), **overrides: Any) -> Benchmark:
    """For the models named, or else for the recipe's student."""
    values = read_settings(recipe, overrides, EVAL_SETTINGS)
    if not (models or "student" in values):
        raise ValueError("there is no model to measure: pass --models")
    if values.get("grader.kind") == "judge" and not (values.get("student") or values.get("coach.model")):
        raise ValueError("the judge needs a model: pass --coach.model")
    if values.get("eval.data"):
        values.setdefault("eval.prompts", EVERY_PROMPT)
    config = measure_config({"student": next(iter(models), None), "name": "eval"} | values)
    kind = EnvironmentBenchmark if config.environment.name else PromptBenchmark
    return kind(config, list(dict.fromkeys(map(str, models))) or [config.student])


def temperature_of(config: Config) -> float:
    usual = config.agent.eval_temperature if config.environment.name else config.sampling.temperature
    return usual if config.eval.temperature is None else config.eval.temperature


def _entry(config: Config, model: str) -> tuple[Config, Vocabulary]:
    """Each model has its own tokenizer. The teacher's counts only where training would borrow its chat template."""
    config, template = replace(config, student=model), config.prompts.template
    own_template = load_part(transformers.AutoTokenizer, config, "student").chat_template
    if template == "plain" or (template == "auto" and own_template):
        config = replace(config, teacher=None)
    return config, load_vocabulary(config)
