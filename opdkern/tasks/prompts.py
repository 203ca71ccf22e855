"""Read prompt files, hold some prompts out, and deal the rest into batches."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

Message = dict[str, Any]
Item = TypeVar("Item")
ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    place: str = ""  # file and line, for error messages
    ids: tuple[int, ...] = ()  # filled in once a tokenizer is at hand
    fields: Mapping[str, Any] = field(default_factory=dict)  # the whole row, for its rubrics or context


def read_prompts(path: str | Path) -> list[Prompt]:
    """Read a `.txt` or `.jsonl` file with one prompt a line, or a `.parquet` table. Blank lines are skipped."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".jsonl", ".txt", ".parquet"):
        raise ValueError(f"{path}: a prompt file must end in .jsonl or .txt, or be a .parquet table")
    if suffix == ".parquet":
        rows = {f"{path}, row {number}": row for number, row in enumerate(_read_table(path), start=1)}
    else:
        lines = enumerate(read_text(path).split("\n"), start=1)
        rows = {f"{path}, line {number}": line.strip() for number, line in lines if line.strip()}

    prompts = []
    for place, row in rows.items():
        try:
            row = json.loads(row) if suffix == ".jsonl" else row
            prompts.append(Prompt(messages_of(row), place, fields=row if isinstance(row, dict) else {}))
        except json.JSONDecodeError as error:
            raise ValueError(f"{place}: not one JSON value a line ({error.msg}, column {error.colno})") from None
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8") from None


def _read_table(path: str | Path) -> list[Any]:
    if find_spec("pyarrow") is None:
        raise ValueError(f"{path}: reading Parquet needs pyarrow: pip install 'opdkern[coach]'")
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def check_messages(messages: list[Any]) -> None:
    for message in messages:
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise ValueError(f"a message needs text under 'role' and 'content', got {message!r}")
        if message["role"] not in ROLES:  # a template would silently print it, or leave the message out
            raise ValueError(f"role must be one of {', '.join(ROLES)}, got {message['role']!r}")


def messages_of(row: Any) -> list[Message]:
    if isinstance(row, dict):
        if "prompt" not in row and "messages" not in row:
            raise ValueError(f"expected a 'prompt' or 'messages' key, found {list(row)}")
        row = row["prompt" if "prompt" in row else "messages"]
    if isinstance(row, str):
        row = [{"role": "user", "content": row}]
    if not isinstance(row, list):
        raise ValueError(f"a prompt must be text or a list of messages, got {row!r}")
    check_messages(row)
    # Supervised data sets end with a reference answer. Here the student writes its own.
    messages = row[:-1] if row and row[-1]["role"] == "assistant" else row
    if not messages or not messages[-1]["content"].strip():
        raise ValueError("the prompt is empty")
    return messages


def choose_held_out(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """Up to `count` prompts and at most a fifth of them, the same whatever the run's seed."""
    return random.Random(0).sample(prompts, min(count, max(1, len(prompts) // 5)))


def shuffled_batches(prompts: Sequence[Item], size: int, seed: int) -> Iterator[list[Item]]:
    """Full batches without end. Every prompt is dealt once before any is dealt again."""

    def epochs() -> Iterator[Item]:
        generator = random.Random(seed)
        while True:
            yield from generator.sample(prompts, len(prompts))

    stream = epochs()
    while True:
        yield list(islice(stream, size))
