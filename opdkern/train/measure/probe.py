"""`opdkern probe`: sample the student once, and see what each candidate teacher would make of it."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import transformers

from opdkern.methods.informativeness import Informativeness, informativeness, within_prompts
from opdkern.rollout import LanguageModel, Rollout
from opdkern.tasks.scores import Estimate
from opdkern.train.engines import check_engine
from opdkern.train.evaluation import Evaluation, graded_means, trace_teacher
from opdkern.train.grading import Grading
from opdkern.train.hardware import choose_device
from opdkern.train.held_out import answer, describe_answers
from opdkern.train.loading import load_part
from opdkern.train.measure.models import choose_problems, load_model, open_sampler, read_problems
from opdkern.train.measure.settings import PROBE_SETTINGS, measure_config, read_settings
from opdkern.train.pair import ranked_stop_ids, swap_outputs
from opdkern.train.vocabulary import DifferentTokenizers, Vocabulary, load_vocabulary

SAMPLES = 4  # enough for some problems to have both right and wrong answers


@dataclass(frozen=True)
class Candidate:
    teacher: str
    kl: float
    informativeness: Informativeness
    within_prompts: Estimate | None
    stop_advantage: float | None  # None if no response ended by itself
    notes: list[str]
    means: list[float] = field(repr=False)  # of the graded responses' advantages

    def record(self) -> dict[str, Any]:
        row: dict[str, Any] = {name: getattr(self, name) for name in ("teacher", "kl", "stop_advantage", "notes")}
        for name, estimate in (("informativeness", self.informativeness.estimate), ("within", self.within_prompts)):
            row |= estimate.metrics(name) if estimate else {}
        return row | {"right": self.informativeness.right, "wrong": self.informativeness.wrong}


@dataclass(frozen=True)
class Findings:
    student: Evaluation
    candidates: list[Candidate]  # the most informative first or, where that is undefined, the nearest
    refused: dict[str, str]  # why, by teacher
    lead: Informativeness | None  # the first's over the second's, on the same responses


class Probe:
    """Construction raises `ValueError` for bad input and loads no weights. The default teacher is the recipe's."""

    def __init__(self, recipe: str | Path | None = None, /, teachers: Sequence[str] = (), **overrides: Any) -> None:
        values = read_settings(recipe, overrides, PROBE_SETTINGS)
        if values.get("eval.temperature") != 0:
            values.setdefault("eval.samples", SAMPLES)
        self.config = config = measure_config(values)
        if not (names := [str(name) for name in teachers or [config.teacher or ""] if name]):
            raise ValueError("there is no teacher to try: pass --teachers")
        choose_device(config.device)
        check_engine(config)
        rows = read_problems(config)
        self.grading = Grading(config, rows)

        self.vocabularies: dict[str, Vocabulary] = {}
        self.refused: dict[str, str] = {}
        for name in names:
            try:
                self.vocabularies[name] = load_vocabulary(replace(config, teacher=name))
            except DifferentTokenizers as error:
                self.refused[name] = str(error)
        if not (usable := list(self.vocabularies.values())):
            raise ValueError("; ".join(self.refused.values()))
        # One set of responses must suit them all. A borrowed chat template is the first one's.
        context = min(filter(None, (each.context for each in usable)), default=None)
        self.vocabulary = replace(usable[0], size=min(each.size for each in usable), context=context)
        self.problems = choose_problems(config, self.vocabulary, rows)
        self.description = f"{config.student} answers {len(self.problems)} of {len(rows)} problems"

    def run(self) -> Findings:
        config, vocabulary, tokenizer = self.config, self.vocabulary, self.vocabulary.encoder.tokenizer
        student = load_model(config, "student", vocabulary)
        eos_ids = [index for each in self.vocabularies.values() for index in each.eos_ids.values()]
        try:
            with open_sampler(config, vocabulary, student, eos_ids) as sampler:
                rollouts = self.grading(answer(config, sampler, self.problems, config.step_seed(0)), tokenizer)
        finally:
            self.grading.close()
        candidates = []
        for name in self.vocabularies:
            gc.collect()  # one teacher at a time is in memory
            candidates.append(self._try(name, student, rollouts))
        candidates.sort(key=lambda candidate: (-(candidate.informativeness.value or 0), candidate.kl))

        lead = None
        if len(candidates) > 1:
            gaps = [first - second for first, second in zip(candidates[0].means, candidates[1].means, strict=True)]
            lead = informativeness(gaps, [rollout.grade for rollout in rollouts if rollout.grade is not None])
        return Findings(describe_answers(config, tokenizer, rollouts), candidates, self.refused, lead)

    def _try(self, name: str, student: LanguageModel, rollouts: Sequence[Rollout]) -> Candidate:
        config, notes = replace(self.config, teacher=name), []
        vocabulary = replace(self.vocabulary, eos_ids=self.vocabularies[name].eos_ids)
        tokenizer, teacher = vocabulary.encoder.tokenizer, load_model(config, "teacher", vocabulary)
        ours, theirs = ranked_stop_ids(student, "student", vocabulary), ranked_stop_ids(teacher, "teacher", vocabulary)
        if ours and theirs and ours[0] != theirs[0]:
            swap_outputs(teacher, ours[0], theirs[0])
            own, other = map(tokenizer.convert_ids_to_tokens, (ours[0], theirs[0]))
            notes.append(f"stops with {other} and the student with {own}; as in training, the two trade places.")
        if load_part(transformers.AutoTokenizer, config, "teacher").chat_template not in (
            None,
            tokenizer.chat_template,
        ):
            notes.append("reads the prompts in a chat template that is not its own; see prompts.template.")

        measured, traces = trace_teacher(student, teacher, rollouts, config.micro_batch_tokens)
        means, grades = graded_means(traces)
        prompts = [rollout.prompt.ids for rollout in rollouts if rollout.grade is not None]
        stops = [trace.values["raw_advantages"][-1].item() for trace in traces if trace.rollout.stopped]
        pooled, within = informativeness(means, grades), within_prompts(means, grades, prompts)
        return Candidate(name, measured["loss"], pooled, within, fmean(stops) if stops else None, notes, means)
