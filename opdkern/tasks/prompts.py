"""Read prompts, hold some out, and deal the rest into batches."""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from opdkern.tasks.columns import Columns, Message, tidied
from opdkern.tasks.sources import SPREADSHEETS, read_source

_NUMBER_WITH_COMMA = re.compile(r"-?\d[\d. ]*,\d+")


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    place: str = ""  # file and line, for error messages
    ids: tuple[int, ...] = ()  # filled in once a tokenizer is at hand
    fields: Mapping[str, Any] = field(default_factory=dict)  # the whole row, for its rubrics or context
    answer: Any = None  # the reference, as the row has it


def read_prompts(source: str | Path, columns: Columns | None = None) -> list[Prompt]:
    """Read a file, a folder from `save_to_disk`, or `hf:OWNER/NAME:SPLIT`. Blank rows are skipped."""
    columns, prompts = columns or Columns(), []
    typed_answers = columns.graded and Path(source).suffix.lower() in SPREADSHEETS
    for place, row in read_source(str(source), columns):
        try:
            fields = tidied(row) if isinstance(row, dict) else {}
            prompt = Prompt(columns.messages_of(fields or row), place, fields=fields, answer=columns.answer_of(fields))
            if typed_answers and _NUMBER_WITH_COMMA.fullmatch(str(prompt.answer)):
                raise ValueError(
                    f"the comma in the answer {prompt.answer!r} may mark decimals, thousands or a list; "
                    "write these as 1.5, 1500 or 1, 5"
                )
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        prompts.append(prompt)
    if not prompts:
        raise ValueError(f"{source} holds no prompts")
    return prompts


def with_instructions(prompt: Prompt, system: str | None, suffix: str | None) -> Prompt:
    """With a system message unless it has its own, and with a line added to its last message."""
    messages = list(prompt.messages)
    if suffix:
        messages[-1] = messages[-1] | {"content": f"{messages[-1]['content']}\n{suffix}"}
    if system and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system})
    return replace(prompt, messages=messages)


def choose_held_out(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """Up to `count` prompts and at most a fifth of them, the same whatever the run's seed."""
    return random.Random(0).sample(prompts, min(count, max(1, len(prompts) // 5)))


def shuffled_batches[Item](prompts: Sequence[Item], size: int, seed: int) -> Iterator[list[Item]]:
    """Full batches without end. Every prompt is dealt once before any is dealt again."""

    def epochs() -> Iterator[Item]:
        generator = random.Random(seed)
        while True:
            yield from generator.sample(prompts, len(prompts))

    stream = epochs()
    while True:
        yield list(islice(stream, size))
