"""Grade a response against its row's reference answer."""

import logging
import re
import threading
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from opdkern.tasks.prompts import Prompt

logger = logging.getLogger(__name__)

_BOXED = "\\boxed{"
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(\s\d{3})+(\.\d+)?")
_SCIENTIFIC = re.compile(r"\.\d+e[-+]?\d|\de(\d|[-+]\d\d)")
_LONGEST_ANSWER = 200  # characters


class ReferenceGrader(ABC):
    """Right is whatever matches one of the row's answers. A model's thinking is not its answer."""

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Raises `ValueError` for a row without an answer."""
        long = [prompt.place for prompt in prompts if max(map(len, references(prompt))) > _LONGEST_ANSWER]
        if long:
            logger.warning(
                "%d reference answers, the first at %s, read like worked solutions with no \\boxed{} or #### to mark "
                "the result, so no response may match. Check columns.answer.",
                *(len(long), long[0]),
            )

    def __call__(self, prompt: Prompt, response: str, stopped: bool = True) -> float:
        reply = response.rpartition("</think>")[2].partition("<think>")[0]
        if not stopped and marked_answer(reply) == reply.strip():
            return 0.0  # the last number of an unfinished response is no answer, and rewarding it pays for rambling
        return float(self.matches(references(prompt), reply))

    @abstractmethod
    def matches(self, answers: list[str], reply: str) -> bool: ...


class ExactGrader(ReferenceGrader):
    def matches(self, answers: list[str], reply: str) -> bool:
        return _plain(marked_answer(reply)) in map(_plain, answers)


class MathGrader(ReferenceGrader):
    def __init__(self) -> None:
        if find_spec("math_verify") is None:
            raise ValueError("grader.kind math needs math-verify: pip install 'opdkern[math]'")

    def matches(self, answers: list[str], reply: str) -> bool:
        from math_verify import parse, verify

        # Its time limit is a signal, which only the main thread can take.
        seconds: Any = 5 if threading.current_thread() is threading.main_thread() else None
        expected = [form for text in answers for form in parse(f"{_BOXED}{_latex(text)}}}", parsing_timeout=seconds)]
        return verify(expected, parse(_with_exponents(reply), parsing_timeout=seconds), timeout_seconds=seconds)


def references(prompt: Prompt) -> list[str]:
    """The answers that count as right. Of a worked solution, that is its marked result."""
    answers = []
    for value in prompt.answer if isinstance(prompt.answer, list) else [prompt.answer]:
        if not isinstance(value, str | int | float | None):
            raise ValueError(f"{prompt.place}: an answer must be text, a number or a list of them, got {value!r:.200}")
        if value is not None and value == value:  # a table's empty number is NaN
            answers.append(marked_answer(str(value).removesuffix(".0") if isinstance(value, float) else str(value)))
    if not answers or not all(answers):
        raise ValueError(
            f"{prompt.place}: the grader needs an answer, and the row has none among {list(prompt.fields)}; "
            "fill it in, or name its column in columns.answer"
        )
    return answers


def marked_answer(text: str) -> str:
    """What the last <answer> tag, #### line or \\boxed{} holds, tried in that order, or else the whole text."""
    before, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" in before:
        text = before.rpartition("<answer>")[2]
    before, hashes, after = text.rstrip().rpartition("####")
    if hashes and "\n" not in after:  # an earlier one is a Markdown heading
        text = after
    if (start := text.rfind(_BOXED)) >= 0:
        depth, start = 1, start + len(_BOXED)
        for brace in re.finditer(r"\\.|[{}]", text[start:]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return text[start : start + brace.start()].strip()
    return text.strip()


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")


def _latex(answer: str) -> str:
    """LaTeX takes a space between digits for a product."""
    return "".join(answer.split()) if _SPACED_THOUSANDS.fullmatch(answer) else _with_exponents(answer)


def _with_exponents(text: str) -> str:
    """math-verify reads 4.5E3 as a number, but the e of 4.5e3 as Euler's, which it may be in 2e-1."""
    return _SCIENTIFIC.sub(lambda match: match[0].upper(), text)
