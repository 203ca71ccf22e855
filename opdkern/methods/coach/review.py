"""Ask a coach about a response, and read its reply."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from string import Template

from opdkern.methods.coach.templates import DIRECTIVES, conversation_text, quote
from opdkern.rollout.chat import Reply
from opdkern.tasks.prompts import Message


class CoachError(RuntimeError):
    """The coach fails too often for the work to go on."""


@dataclass(frozen=True)
class Review:
    score: float | None = None
    advice: str = ""
    problem: str | None = None  # why the reply lacks what was asked for
    reply: str = ""


@dataclass(frozen=True)
class Example:
    """A request and its model reply. Small models keep the format only after seeing some."""

    messages: list[Message]
    rubrics: str
    response: str = ""
    analysis: str = ""
    score: str = ""
    advice: str = ""


@dataclass(frozen=True)
class Reviewer:
    """`wanted` is experience, category, critique or score; or rubrics, to have them written."""

    wanted: str
    template: Template
    examples: Sequence[Example] = ()

    def request(self, messages: list[Message], response: str = "", rubrics: str = "") -> list[Message]:
        turns = []
        for example in self.examples:
            turns.append(self._question(example.messages, example.response, example.rubrics))
            turns.append({"role": "assistant", "content": self._answer(example)})
        return [*turns, self._question(messages, response, rubrics)]

    def read(self, reply: Reply) -> Review:
        # A reasoning model's drafts are not its verdict.
        text = re.split("<think>", re.split("</think>", reply.text)[-1])[0].strip()
        score = _score(_tagged(text, "score"))
        if self.wanted in ("score", "critique"):
            # A score is also what tells a critique from a refusal.
            lack = "no score from 1 to 10 in <score> tags" if score is None else None
            advice = text if self.wanted == "critique" and score is not None else ""
        else:
            advice = _tagged(text, self.wanted)
            if self.wanted == "category":
                advice = DIRECTIVES.get(re.split(r"\W", advice.strip("-*` ").lower())[0], "")
            advice = advice if re.search(r"\w", advice) else ""
            lack = None if advice else f"nothing usable in <{self.wanted}> tags"
        problem = lack and (reply.problem or (lack if text else "an empty reply"))
        return Review(score, advice, problem, reply.text)

    def _question(self, messages: list[Message], response: str, rubrics: str) -> Message:
        fields = {"prompt": conversation_text(messages), "response": response, "rubrics": rubrics}
        return {"role": "user", "content": self.template.substitute({k: quote(v) for k, v in fields.items()})}

    def _answer(self, example: Example) -> str:
        if self.wanted == "rubrics":
            return f"<rubrics>\n{example.rubrics}\n</rubrics>"
        ending = f"\n<{self.wanted}>{example.advice}</{self.wanted}>" if example.advice else ""
        return f"{example.analysis}\n<score>{example.score}</score>{ending}"


class FailureWatch:
    """Raises `CoachError` once more than the share `limit` of a batch of reviews, and those just before it, fail."""

    ENOUGH = 32  # reviews, for their share of failures to be more than bad luck

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._recent: list[Review] = []

    def collect(self, reviews: Iterable[Review]) -> list[Review]:
        """Judges the reviews as they arrive, so that a dead server is not waited on for thousands of requests."""
        seen = self._recent[-self.ENOUGH :]
        start, failed = len(seen), sum(review.problem is not None for review in seen)
        for review in reviews:
            seen.append(review)
            failed += review.problem is not None
            if len(seen) >= self.ENOUGH and failed > self.limit * len(seen):
                raise _error(seen)
        if self.limit < 1 and failed == len(seen) >= self.ENOUGH // 8:
            raise _error(seen)
        self._recent = seen
        return seen[start:]


def _error(reviews: Sequence[Review]) -> CoachError:
    failed = [review for review in reviews if review.problem]
    causes = Counter(review.problem for review in failed).most_common(3)
    message = f"{len(failed)} of the coach's last {len(reviews)} replies were unusable: "
    message += "; ".join(f"{cause} ({count})" for cause, count in causes)
    if text := next((review.reply for review in failed if review.problem == causes[0][0]), ""):
        message += f". One ended {text[-200:]!r}. If the coach strays from the format, set coach.examples"
    return CoachError(message)


def _tagged(text: str, tag: str) -> str:
    """What the last such tag holds, if it is closed. Earlier ones may be drafts or quotations."""
    opened = re.split(f"<{tag}>", text, flags=re.IGNORECASE)
    closed = re.split(f"</{tag}>", opened[-1], flags=re.IGNORECASE)
    return closed[0].strip() if len(opened) > 1 and len(closed) > 1 else ""


def _score(text: str) -> float | None:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)(?:\s*(?:/|out of)\s*10)?", text.strip("*. "))
    return float(match[1]) if match and 1 <= float(match[1]) <= 10 else None
