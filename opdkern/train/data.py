"""A run's prompts, from files to token ids."""

import logging
from operator import attrgetter
from pathlib import Path

from opdkern.tasks.columns import Columns
from opdkern.tasks.encoding import encode_prompts
from opdkern.tasks.prompts import Prompt, choose_held_out, read_prompts, with_instructions
from opdkern.tasks.sources import HUB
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


def source_of(config: Config, key: str) -> str:
    """The file, folder or Hub data set that a setting names."""
    name = attrgetter(key)(config)
    if name.startswith(HUB):
        return name
    if not (path := Path(name).expanduser()).exists():
        hint = "" if path.suffix else f"; for a Hub data set, write {HUB}{name}:SPLIT"
        raise ValueError(f"{key} {name!r} is not a file{hint}")
    return str(path)


def read_rows(config: Config, key: str) -> list[Prompt]:
    """The rows as they are written. `columns.*` describes `data` and `eval.data` alone."""
    named = Columns(config.columns.prompt, config.columns.answer, graded=config.grader.kind is not None)
    return read_prompts(source_of(config, key), named if key in ("data", "eval.data") else None)


def read_instructed(config: Config, key: str) -> list[Prompt]:
    return [with_instructions(row, config.prompts.system, config.prompts.suffix) for row in read_rows(config, key)]


def read_data(config: Config) -> tuple[list[Prompt], list[Prompt]]:
    """The rows of `data` and of `eval.data`, with `prompts.system` and `prompts.suffix`."""
    use_eval_file = config.eval.prompts > 0 and config.eval.data is not None
    return read_instructed(config, "data"), read_instructed(config, "eval.data") if use_eval_file else []


def prompt_limit(config: Config, vocabulary: Vocabulary) -> int:
    limit = config.prompts.max_tokens
    if vocabulary.context is not None:
        limit = min(limit, vocabulary.context - config.sampling.max_tokens)
        if limit < 1:
            raise ValueError(
                f"sampling.max_tokens is {config.sampling.max_tokens}, which leaves no room for a prompt "
                f"in the models' context of {vocabulary.context}"
            )
    return limit


def encode_rows(config: Config, vocabulary: Vocabulary, rows: list[Prompt], key: str) -> list[Prompt]:
    """The rows of the setting `key` with their ids, less any that are dropped for their length."""
    limit, drop = prompt_limit(config, vocabulary), config.prompts.overlong == "drop"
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
