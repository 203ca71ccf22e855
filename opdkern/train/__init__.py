"""The trainer: `train("opd-demo", steps=5)`, or `Trainer(Config(...)).run()`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

if _missing := [name for name in ("transformers", "yaml", "tqdm") if find_spec(name) is None]:
    raise ModuleNotFoundError(f"training needs {', '.join(_missing)}: pip install 'opdkern[train]'", name=_missing[0])

from opdkern.train.config import (
    Config,
    LossConfig,
    OptimizerConfig,
    PolicyConfig,
    PromptConfig,
    SamplingConfig,
)
from opdkern.train.eval_config import EvalConfig
from opdkern.train.evaluation import Result
from opdkern.train.loop import Trainer
from opdkern.train.recipe import load_recipe

__all__ = [
    "Config",
    "EvalConfig",
    "LossConfig",
    "OptimizerConfig",
    "PolicyConfig",
    "PromptConfig",
    "Result",
    "SamplingConfig",
    "Trainer",
    "load_recipe",
    "train",
]


def train(recipe: str | Path, /, *, resume: bool = False, **overrides: Any) -> Result:
    """Run a shipped recipe or a YAML file, as `opdkern train` does."""
    return Trainer(load_recipe(recipe, **overrides), resume=resume).run()
