"""Held-out evaluation, and the summary that ends a run."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from opdkern.methods.informativeness import informativeness
from opdkern.rollout import LanguageModel, Rollout, Trace
from opdkern.rollout.teacher import AnyTeacher
from opdkern.train.pair import Pair
from opdkern.train.teachers import kl_meter
from opdkern.train.update import accumulate


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    samples: list[dict[str, Any]]  # each has the `prompt` as messages, the `response` and whether it `stopped`
    headline: dict[str, str]  # what to show the user, by label

    def __or__(self, other: "Evaluation") -> "Evaluation":
        return Evaluation(self.metrics | other.metrics, self.samples + other.samples, self.headline | other.headline)


@dataclass(frozen=True)
class Result:
    folder: Path
    evaluations: dict[int, Evaluation]  # by step; empty when evaluation is off
    skipped_steps: int
    alarms: Sequence[str] = ()

    def summary(self, examples: int = 3) -> str:
        lines = []
        if self.evaluations:
            before, after = self.evaluations[0], self.evaluations[max(self.evaluations)]
            pairs = zip(before.samples, after.samples, strict=False)
            for old, new in [pair for pair in pairs if not pair[0].get("sample")][:examples]:
                lines += [_excerpt("Prompt", old["prompt"][-1]["content"], whole=True)]
                lines += [_excerpt("  before", old["response"], old["stopped"])]
                lines += [_excerpt("  after", new["response"], new["stopped"]), ""]
            lines += [f"{name}: {value} -> {after.headline.get(name)}" for name, value in before.headline.items()]
        if self.skipped_steps:
            lines.append(f"Steps skipped for a gradient that was not finite: {self.skipped_steps}")
        return "\n".join([*lines, *self.alarms, f"Model: {self.folder / 'model'}"])


def held_out_kl(pair: Pair, teacher: AnyTeacher, rollouts: Sequence[Rollout], budget: int) -> Evaluation:
    """Exact reverse KL per token at temperature 1, whatever the training loss, so that runs can be compared.

    Graded rollouts also give the teacher's informativeness.
    """
    measured, traces = trace_teacher(pair.student, teacher, rollouts, budget)
    metrics = {"eval/kl": measured["loss"], "eval/entropy": measured["entropy"]}
    if estimate := informativeness(*graded_means(traces)).estimate:
        metrics |= estimate.metrics("eval/informativeness")
    return Evaluation(metrics, [], {"Held-out KL": f"{measured['loss']:.3f}"})


@torch.no_grad()
def trace_teacher(
    student: LanguageModel, teacher: AnyTeacher, rollouts: Sequence[Rollout], budget: int
) -> tuple[dict[str, float], list[Trace]]:
    traces: list[Trace] = []
    meter = kl_meter(teacher)
    return accumulate(student, meter, meter.annotate(rollouts), budget, traces=traces), traces


def graded_means(traces: Sequence[Trace]) -> tuple[list[float], list[float]]:
    """The graded responses' mean raw advantages, and their grades."""
    graded = [(trace, trace.rollout.grade) for trace in traces if trace.rollout.grade is not None]
    return [trace.values["raw_advantages"].mean().item() for trace, _ in graded], [grade for _, grade in graded]


def describe_responses(pair: Pair, rollouts: Sequence[Rollout]) -> Evaluation:
    return describe_texts(pair.tokenizer, rollouts)


def describe_texts(tokenizer: Any, rollouts: Sequence[Rollout]) -> Evaluation:
    metrics = {f"eval/{name}": value for name, value in length_metrics(rollouts).items()}
    samples = [
        {"prompt": rollout.prompt.messages, "response": rollout.text(tokenizer), "stopped": rollout.stopped}
        for rollout in rollouts
    ]
    stopped = f"{sum(rollout.stopped for rollout in rollouts)} of {len(rollouts)}"
    return Evaluation(metrics, samples, {"Answers that end by themselves": stopped})


def length_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    return {
        "response_length": fmean(len(rollout.response) for rollout in rollouts),
        "cut_off_fraction": fmean(not rollout.stopped for rollout in rollouts),
    }


def _excerpt(label: str, text: str, whole: bool) -> str:
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    shown = line[:300] + ("" if whole and len(line) <= 300 else " [...]")
    return textwrap.fill(shown or "(nothing)", 100, initial_indent=f"{label}:".ljust(10), subsequent_indent=" " * 10)
