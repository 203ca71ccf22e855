"""A run's prompts, from files to token ids."""

import logging
from functools import partial
from pathlib import Path

from opdkern.tasks.encoding import encode_prompts
from opdkern.tasks.prompts import Prompt, choose_held_out, read_prompts
from opdkern.train.config import Config
from opdkern.train.pair import Vocabulary

logger = logging.getLogger(__name__)


def read_data(config: Config) -> tuple[list[Prompt], list[Prompt]]:
    """The rows of `data` and of `eval.data`."""
    use_eval_file = config.eval.prompts > 0 and config.eval.data is not None
    return _read("data", str(config.data)), _read("eval.data", str(config.eval.data)) if use_eval_file else []


def prepare_data(
    config: Config, vocabulary: Vocabulary, rows: list[Prompt], eval_rows: list[Prompt]
) -> tuple[list[Prompt], list[Prompt]]:
    """Encoded prompts for training and for evaluation, with none in common."""
    limit = config.prompts.max_tokens
    if vocabulary.context is not None:
        limit = min(limit, vocabulary.context - config.sampling.max_tokens)
        if limit < 1:
            raise ValueError(
                f"sampling.max_tokens is {config.sampling.max_tokens}, which leaves no room for a prompt "
                f"in the models' context of {vocabulary.context}"
            )
    encode = partial(
        encode_prompts,
        encoder=vocabulary.encoder,
        vocab_size=vocabulary.size,
        max_tokens=limit,
        drop_overlong=config.prompts.overlong == "drop",
    )
    prompts = encode(rows)
    if not prompts:
        raise ValueError(f"data {config.data!r} has no prompt of at most {limit} tokens")
    held_out = encode(eval_rows)[: config.eval.prompts] if eval_rows else choose_held_out(prompts, config.eval.prompts)
    if eval_rows and not held_out:
        raise ValueError(f"eval.data {config.eval.data!r} has no prompt of at most {limit} tokens")

    reserved = {prompt.ids for prompt in held_out}
    training = [prompt for prompt in prompts if prompt.ids not in reserved]
    if not training:
        raise ValueError(f"every prompt in data {config.data!r} is held out; add prompts, or set eval.prompts to 0")
    if eval_rows and len(training) < len(prompts):
        logger.warning("Not training on %d prompts that are also in eval.data.", len(prompts) - len(training))
    return training, held_out


def _read(key: str, name: str) -> list[Prompt]:
    path = Path(name).expanduser()
    if not path.is_file():
        raise ValueError(f"{key} {name!r} is not a file")
    return read_prompts(path)
