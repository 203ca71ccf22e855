"""`opdkern rubrics`: copy a prompt file, with rubrics added by the coach."""

import json
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from tqdm.auto import tqdm

from opdkern.methods.coach import FailureWatch
from opdkern.tasks.columns import Columns
from opdkern.tasks.guidance import RUBRIC_KEYS, rubrics_of
from opdkern.tasks.prompts import Message, Prompt
from opdkern.train.config import Config
from opdkern.train.data import read_rows, source_of
from opdkern.train.experiments import coach_clients
from opdkern.train.experiments.coach_files import load_reviewer
from opdkern.train.recipe import SETTINGS

FLAGS = [
    *("data", "columns.prompt", "student", "seed", "device", "precision"),
    *("prompts.template_options", "templates.rubrics"),
    *(key for key in SETTINGS if key.startswith("coach.") and key != "coach.replies"),
]
_ROW_START = b'{"prompt": ['


@dataclass
class Tally:
    path: Path
    resumed: int = 0
    copied: int = 0
    written: int = 0
    failures: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        lines = [f"{self.path}: {self.written} new, {self.copied} had rubrics, {self.resumed} were already there"]
        lines += [f"{count} left out: {cause}" for cause, count in self.failures.most_common()]
        if self.failures:
            lines.append("Run it again to retry them; give a local coach another --seed.")
        return "\n".join(lines)


def write_rubrics(config: Config, output: str | Path) -> Tally:
    """Appends to `output` each row of `config.data` that it lacks. The input is only read."""
    path = Path(output).expanduser()
    if config.method != "coach":
        raise ValueError(f"rubrics need a recipe with a coach, such as coach; this one's method is {config.method}")
    if path.exists() and (source := Path(source_of(config, "data"))).exists() and path.samefile(source):
        raise ValueError(f"output {str(output)!r} is the input; choose another file")
    if path.suffix.lower() != ".jsonl":
        raise ValueError(f"output {str(output)!r} must end in .jsonl")
    rows = read_rows(config, "data")
    remaining, whole = _resume(path, rows)
    tally, todo = Tally(path, resumed=len(rows) - len(remaining)), [(row, rubrics_of(row)) for row in remaining]
    reviewer, watch = load_reviewer(config, "rubrics"), FailureWatch(config.coach.max_failures)

    with ExitStack() as stack:
        if not all(rubrics for _, rubrics in todo):
            coach_clients.check_client(config, reviewer)
            client = stack.enter_context(closing(coach_clients.open_client(config)))
        path.parent.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(path.open("ab", buffering=0))
        file.truncate(len(whole))
        file.write(b"\n" if whole and not whole.endswith(b"\n") else b"")
        progress = stack.enter_context(tqdm(total=len(rows), initial=tally.resumed, unit="prompt", disable=None))
        size = 4 * config.coach.concurrency  # all that an interruption can lose
        for start in range(0, len(todo), size):
            chunk = todo[start : start + size]
            requests = [reviewer.request(row.messages) for row, rubrics in chunk if not rubrics]
            replies = iter(client.submit(requests) if requests else [])
            reviews = []
            for row, rubrics in chunk:
                if rubrics:
                    tally.copied += 1
                    file.write(_line(row))
                    continue
                reviews.append(review := reviewer.read(next(replies).result()))
                if review.problem:
                    tally.failures[review.problem] += 1
                else:
                    tally.written += 1
                    file.write(_line(row, review.advice))
            progress.update(len(chunk))
            watch.collect(reviews)
    return tally


def _line(row: Prompt, rubrics: str | None = None) -> bytes:
    replaced = ("prompt", *(RUBRIC_KEYS if rubrics else ()))
    others = {key: value for key, value in row.fields.items() if key not in replaced}
    values = {"prompt": row.messages, **others, **({"rubrics": rubrics} if rubrics else {})}
    # `default` is for what Parquet holds and JSON does not, such as dates.
    return json.dumps(values, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"


def _resume(path: Path, rows: list[Prompt]) -> tuple[list[Prompt], bytes]:
    """The rows that the output lacks, and its content without a torn last line. Refuses a file that is not ours."""
    content = path.read_bytes() if path.exists() else b""
    expected, lines = Counter(_key(row.messages) for row in rows), content.split(b"\n")
    done: Counter[str] = Counter()
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            key = _key(Columns().messages_of(row))
            ours = isinstance(row, dict) and any(map(row.get, RUBRIC_KEYS)) and done[key] < expected[key]
        except ValueError:
            if number == len(lines) and _ROW_START.startswith(line[: len(_ROW_START)]):
                content = content.removesuffix(line)
                break
            ours = False
        if not ours:
            raise ValueError(f"{path}, line {number} is not a prompt of this data with rubrics; choose another output")
        done[key] += 1

    remaining = []
    for prompt in rows:
        done[key := _key(prompt.messages)] -= 1
        if done[key] < 0:
            remaining.append(prompt)
    return remaining, content


def _key(messages: list[Message]) -> str:
    return json.dumps([(message["role"], message["content"]) for message in messages])
