"""Read prompt files, hold some prompts out, and deal the rest into batches."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

Message = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    place: str = ""  # file and line, for error messages
    ids: tuple[int, ...] = ()  # filled in once a tokenizer is at hand


def read_prompts(path: str | Path) -> list[Prompt]:
    """Read a `.txt` or `.jsonl` file with one prompt a line. Blank lines are skipped."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".jsonl", ".txt"):
        raise ValueError(f"{path}: a prompt file must end in .jsonl or .txt")
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8") from None

    prompts = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            prompts.append(Prompt(_messages(json.loads(line) if suffix == ".jsonl" else line.strip()), place))
        except json.JSONDecodeError as error:
            raise ValueError(f"{place}: not one JSON value a line ({error.msg}, column {error.colno})") from None
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def _messages(row: Any) -> list[Message]:
    if isinstance(row, dict):
        if "prompt" not in row and "messages" not in row:
            raise ValueError(f"expected a 'prompt' or 'messages' key, found {list(row)}")
        row = row["prompt" if "prompt" in row else "messages"]
    if isinstance(row, str):
        row = [{"role": "user", "content": row}]
    if not isinstance(row, list):
        raise ValueError(f"a prompt must be text or a list of messages, got {row!r}")
    for message in row:
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise ValueError(f"a message needs text under 'role' and 'content', got {message!r}")
        if message["role"] not in ROLES:  # a template would silently print it, or leave the message out
            raise ValueError(f"role must be one of {', '.join(ROLES)}, got {message['role']!r}")
    # Supervised data sets end with a reference answer. Here the student writes its own.
    messages = row[:-1] if row and row[-1]["role"] == "assistant" else row
    if not messages or not messages[-1]["content"].strip():
        raise ValueError("the prompt is empty")
    return messages


def choose_held_out(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """Up to `count` prompts and at most a fifth of them, the same whatever the run's seed."""
    return random.Random(0).sample(prompts, min(count, max(1, len(prompts) // 5)))


def shuffled_batches(prompts: Sequence[Prompt], size: int, seed: int) -> Iterator[list[Prompt]]:
    """Full batches without end. Every prompt is dealt once before any is dealt again."""

    def epochs() -> Iterator[Prompt]:
        generator = random.Random(seed)
        while True:
            yield from generator.sample(prompts, len(prompts))

    stream = epochs()
    while True:
        yield list(islice(stream, size))
