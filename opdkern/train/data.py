"""A run's prompts, from files to token ids."""

import logging
from operator import attrgetter
from pathlib import Path

from opdkern.tasks.encoding import encode_prompts
from opdkern.tasks.prompts import Prompt, choose_held_out, read_prompts
from opdkern.train.config import Config
from opdkern.train.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def file_of(config: Config, key: str) -> Path:
    """The file that a setting names."""
    name = attrgetter(key)(config)
    path = Path(name).expanduser()
    if not path.is_file():
        raise ValueError(f"{key} {name!r} is not a file")
    return path


def read_rows(config: Config, key: str) -> list[Prompt]:
    return read_prompts(file_of(config, key))


def read_data(config: Config) -> tuple[list[Prompt], list[Prompt]]:
    """The rows of `data` and of `eval.data`."""
    use_eval_file = config.eval.prompts > 0 and config.eval.data is not None
    return read_rows(config, "data"), read_rows(config, "eval.data") if use_eval_file else []


def encode_rows(config: Config, vocabulary: Vocabulary, rows: list[Prompt], key: str) -> list[Prompt]:
    """The rows of the setting `key` with their ids, less any that are dropped for their length."""
    limit = config.prompts.max_tokens
    if vocabulary.context is not None:
        limit = min(limit, vocabulary.context - config.sampling.max_tokens)
        if limit < 1:
            raise ValueError(
                f"sampling.max_tokens is {config.sampling.max_tokens}, which leaves no room for a prompt "
                f"in the models' context of {vocabulary.context}"
            )
    drop = config.prompts.overlong == "drop"
    prompts = encode_prompts(rows, vocabulary.encoder, vocab_size=vocabulary.size, max_tokens=limit, drop_overlong=drop)
    if not prompts:
        raise ValueError(f"{key} {attrgetter(key)(config)!r} has no prompt of at most {limit} tokens")
    return prompts


def prepare_data(
    config: Config, vocabulary: Vocabulary, rows: list[Prompt], eval_rows: list[Prompt]
) -> tuple[list[Prompt], list[Prompt]]:
    """Encoded prompts for training and for evaluation, with none in common."""
    prompts = encode_rows(config, vocabulary, rows, "data")
    if eval_rows:
        held_out = encode_rows(config, vocabulary, eval_rows, "eval.data")[: config.eval.prompts]
    else:
        held_out = choose_held_out(prompts, config.eval.prompts)

    reserved = {prompt.ids for prompt in held_out}
    training = [prompt for prompt in prompts if prompt.ids not in reserved]
    if not training:
        raise ValueError(f"every prompt in data {config.data!r} is held out; add prompts, or set eval.prompts to 0")
    if eval_rows and len(training) < len(prompts):
        logger.warning("Not training on %d prompts that are also in eval.data.", len(prompts) - len(training))
    return training, held_out
