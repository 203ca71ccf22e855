"""From the settings to what samples from the student."""

from collections.abc import Sequence

from opdkern.rollout import Engine, LanguageModel, TransformersEngine
from opdkern.train.config import Config
from opdkern.train.vocabulary import Vocabulary


def check_engine(config: Config) -> None:
    """Everything that can be checked before any weights load."""


def open_engine(config: Config, vocabulary: Vocabulary, student: LanguageModel, stop_ids: Sequence[int]) -> Engine:
    return TransformersEngine(student, stop_ids, config.sampling.batch_size)
