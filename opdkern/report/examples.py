"""Choose the responses, advice and episodes that the page shows. Logs are streamed, since they can be large."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

from opdkern.report.logs import Row, read_log, spread
from opdkern.report.runs import Run

_MOST_PIECES = 1500  # of one response; its middle is left out


class Piece(NamedTuple):
    text: str
    advantage: float  # of all its tokens together
    tokens: int


@dataclass(frozen=True)
class Response:
    row: Row
    head: list[Piece]
    left_out: int  # tokens
    tail: list[Piece]
    mean: float
    review: Row | None  # the coach's


@dataclass(frozen=True)
class Step:
    number: int
    responses: list[Response]
    advice: list[Row]  # on other responses
    episodes: list[Row]


def example_steps(run: Run, count: int, rows: int) -> list[Step]:
    """`count` steps across the run and those of its alarms, each with up to `rows` examples of a kind."""
    recorded = sorted({row["step"] for row in read_log(run.folder, "tokens")}) or [s for s in run.steps if s]
    wanted = sorted({*spread(recorded[::-1], count), *(alarm["step"] for alarm in run.alarms)})
    tokens, advice, episodes = (_at_steps(run, name, wanted) for name in ("tokens", "advice", "trajectories"))
    steps = []
    for step in wanted:
        reviews = {(row["prompt"], row["response"]): row for row in advice[step]}
        responses = [_response(row, reviews) for row in spread(tokens[step], rows)]
        unshown = [row for row in reviews.values() if all(row is not response.review for response in responses)]
        unshown.sort(key=lambda row: -math.inf if row["score"] is None else row["score"], reverse=True)
        steps.append(Step(step, responses, spread(unshown, rows), _episodes(episodes[step], rows)))
    return [step for step in steps if step.responses or step.advice or step.episodes]


def held_out(run: Run, rows: int) -> list[tuple[Row, ...]]:
    """Answers to the same prompts, at the first evaluation and at the latest."""
    evaluations: list[list[Row]] = []
    for _, group in groupby(read_log(run.folder, "samples"), itemgetter("step")):
        evaluations[1:] = [list(group)]
    if not evaluations:
        return []
    # Not by position: an episode that failed, or a log still being written, leaves gaps.
    first, *later = ({str((row.get("task"), row["prompt"])): row for row in found} for found in evaluations)
    shared = (key for key in first if all(key in answers for answers in later))
    return [tuple(answers[key] for answers in (first, *later)) for key in islice(shared, rows)]


def _at_steps(run: Run, name: str, steps: Collection[int]) -> dict[int, list[Row]]:
    found = defaultdict(list)
    for row in read_log(run.folder, name):
        if row["step"] in steps:
            found[row["step"]].append(row)
    return found


def _response(row: Row, reviews: dict[tuple[str, str], Row]) -> Response:
    pieces, half = list(_whole_characters(row)), _MOST_PIECES // 2
    head, middle, tail = pieces, [], []
    if len(pieces) > _MOST_PIECES:
        head, middle, tail = pieces[:half], pieces[half:-half], pieces[-half:]
    mean = sum(piece.advantage for piece in pieces) / len(row["pieces"])
    text = "".join(row["pieces"][:-1] if row["stopped"] else row["pieces"])
    return Response(row, head, sum(piece.tokens for piece in middle), tail, mean, reviews.get((row["prompt"], text)))


def _whole_characters(row: Row) -> Iterator[Piece]:
    """A token without text joins the next, which completes its character."""
    total, tokens = 0.0, 0
    for text, advantage in zip(row["pieces"], row["advantages"], strict=True):
        total, tokens = total + (math.nan if advantage is None else advantage), tokens + 1
        if text:
            yield Piece(text, total, tokens)
            total, tokens = 0.0, 0
    if tokens:
        yield Piece("", total, tokens)


def _episodes(rows: list[Row], count: int) -> list[Row]:
    """Whole tasks, since turns are matched within one. First come those whose turn weights moved the most."""

    def interest(task: list[Row]) -> tuple[float, float]:
        moved = max(abs(turn["weight"] - 1) for row in task for turn in row["turns"])
        return moved, max(abs(row["advantage"]) for row in task)

    tasks = sorted((list(group) for _, group in groupby(rows, itemgetter("task"))), key=interest, reverse=True)
    chosen: list[Row] = []
    for task in tasks:
        chosen += spread(sorted(task, key=itemgetter("advantage"), reverse=True), count - len(chosen))
    return [row | {"spans": _split(row["turns"], row["spans"])} for row in chosen]


def _split(turns: list[Row], lengths: list[int]) -> list[list[Row]]:
    numbered = (turn | {"number": number} for number, turn in enumerate(turns))
    return [list(islice(numbered, length)) for length in lengths]
