"""Held-out evaluation, and the summary that ends a run."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from opdkern.rollout import LanguageModel, Rollout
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
            for old, new in zip(before.samples[:examples], after.samples[:examples], strict=False):
                lines += [_excerpt("Prompt", old["prompt"][-1]["content"], whole=True)]
                lines += [_excerpt("  before", old["response"], old["stopped"])]
                lines += [_excerpt("  after", new["response"], new["stopped"]), ""]
            lines += [f"{name}: {value} -> {after.headline.get(name)}" for name, value in before.headline.items()]
        if self.skipped_steps:
            lines.append(f"Steps skipped for a gradient that was not finite: {self.skipped_steps}")
        return "\n".join([*lines, *self.alarms, f"Model: {self.folder / 'model'}"])


def evaluate(pair: Pair, teacher: LanguageModel, rollouts: Sequence[Rollout], budget: int) -> Evaluation:
    return held_out_kl(pair, teacher, rollouts, budget) | describe_responses(pair, rollouts)


@torch.no_grad()
def held_out_kl(pair: Pair, teacher: LanguageModel, rollouts: Sequence[Rollout], budget: int) -> Evaluation:
    """Exact reverse KL per token at temperature 1, whatever the training loss, so that runs can be compared."""
    meter = kl_meter(teacher)
    measured = accumulate(pair.student, meter, meter.annotate(rollouts), budget)
    metrics = {"eval/kl": measured["loss"], "eval/entropy": measured["entropy"]}
    return Evaluation(metrics, [], {"Held-out KL": f"{measured['loss']:.3f}"})


def describe_responses(pair: Pair, rollouts: Sequence[Rollout]) -> Evaluation:
    metrics = {f"eval/{name}": value for name, value in length_metrics(rollouts).items()}
    samples = [
        {"prompt": rollout.prompt.messages, "response": rollout.text(pair.tokenizer), "stopped": rollout.stopped}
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
