"""Each method wired to its models and data. The module named after `config.method` offers `build(config)`."""

import importlib

from opdkern.train.config import Config
from opdkern.train.experiments.base import Experiment


def build_experiment(config: Config) -> Experiment:
    return importlib.import_module(f"{__name__}.{config.method}").build(config)
