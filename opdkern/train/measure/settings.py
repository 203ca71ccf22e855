"""The part of a recipe that acts when nothing is trained."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opdkern.train.config import Config
from opdkern.train.hardware import launched_ranks
from opdkern.train.recipe import SETTINGS, build, flatten, read_recipe


def _settings(*names: str) -> list[str]:
    return [key for key in SETTINGS if key in names or key.rpartition(".")[0] + "." in names]


_JUDGE = [key for key in _settings("coach.", "templates.score") if key != "coach.replies"]
_PROMPTS = _settings("data", "eval.data", "columns.", "grader.", "prompts.overlong", "prompts.system", "prompts.suffix")
_ENVIRONMENT = _settings("environment.", "agent.overlong", "agent.eval_temperature")
_SAMPLING = _settings(
    *("seed", "device", "precision", "prompts.max_tokens", "prompts.template", "prompts.template_options"),
    *("sampling.", "sampler.", "eval.prompts", "eval.samples", "eval.temperature"),
)
EVAL_SETTINGS = [*_PROMPTS, *_SAMPLING, "teacher", *_JUDGE, *_ENVIRONMENT]
PROBE_SETTINGS = ["student", *_PROMPTS, *_SAMPLING, "micro_batch_tokens", *_JUDGE]
EVERY_PROMPT = sys.maxsize


@dataclass(frozen=True, kw_only=True)
class MeasureConfig(Config):
    def _check_method(self) -> None:
        if launched_ranks() > 1:
            raise ValueError("this command runs in one process: start it without torchrun")
        if not (self.data or self.eval.data or self.environment.name):
            raise ValueError("there is nothing to answer: name a recipe, or pass --data")
        if self.eval.prompts == 0:
            raise ValueError("eval.prompts is 0, which leaves nothing to answer: pass --eval.prompts")


def read_settings(recipe: str | Path | None, overrides: Mapping[str, Any], acting: list[str]) -> dict[str, Any]:
    """By dotted name. A recipe's other settings are left out, and other overrides are refused.

    `data` as an override is the set to measure on, whereas a recipe's is for training and has a part held out.
    """
    written, given = read_recipe(recipe) if recipe else {}, flatten(overrides)
    values = {key: value for key, value in written.items() if key in (*acting, "name", "student", "teacher")}
    if written.get("method") == "coach" and written.get("feedback.kind") != "context":
        values["grader.kind"] = "judge"
    if "data" in given and "eval.data" in given:
        raise ValueError("data and eval.data both name the prompts to measure on; give one of them")
    if source := given.get("data") or given.get("eval.data"):
        values.pop("eval.prompts", None)
        values |= {"eval.data": source, "name": Path(source).name}
    values |= given

    in_environment, judged = values.get("environment.name"), values.get("grader.kind") == "judge"
    for key in given:
        for idle, reason in (
            (key not in acting, "on this command"),
            (key in _PROMPTS and in_environment, "in an environment"),
            (key in _ENVIRONMENT and not in_environment, "without environment.name"),
            (key in _JUDGE and not judged, "unless grader.kind is judge"),
        ):
            if idle:
                raise ValueError(f"{key} has no effect {reason}")
    return values


def measure_config(values: Mapping[str, Any]) -> Config:
    return build(MeasureConfig, values)
