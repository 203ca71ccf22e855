"""A model that only answers, and the problems that it is given."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager

from opdkern.rollout import LanguageModel, StudentSampler
from opdkern.tasks.prompts import Prompt
from opdkern.train.config import Config
from opdkern.train.data import encode_rows, prepare_data, read_instructed
from opdkern.train.engines import open_engine
from opdkern.train.hardware import choose_device, choose_dtype
from opdkern.train.loading import load_frozen
from opdkern.train.pair import declared_stop_ids
from opdkern.train.vocabulary import Vocabulary


def read_problems(config: Config) -> list[Prompt]:
    return read_instructed(config, "eval.data" if config.eval.data else "data")


def choose_problems(config: Config, vocabulary: Vocabulary, rows: list[Prompt]) -> list[Prompt]:
    """Those that training would hold out, encoded."""
    if config.eval.data:
        return encode_rows(config, vocabulary, rows, "eval.data")[: config.eval.prompts]
    return prepare_data(config, vocabulary, rows, [])[1]


def load_model(config: Config, role: str, vocabulary: Vocabulary) -> LanguageModel:
    device = choose_device(config.device)
    return load_frozen(config, role, vocabulary.size, device, choose_dtype(config.precision, device))


@contextmanager
def open_sampler(
    config: Config, vocabulary: Vocabulary, model: LanguageModel, eos_ids: Collection[int | None]
) -> Iterator[StudentSampler]:
    """A response ends at one of the model's own stop tokens, or at one of `eos_ids`."""
    stop_ids = sorted({index for eos_id in eos_ids for index in declared_stop_ids(model, eos_id)})
    with closing(open_engine(config, vocabulary, model, stop_ids)) as engine:
        yield StudentSampler(engine, config.sampling.max_tokens, config.sampling.temperature)
