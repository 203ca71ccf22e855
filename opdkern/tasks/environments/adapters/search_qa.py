"""Question answering with a search tool, graded by exact match."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence
from functools import lru_cache

from ..parsing import first_block, parse_search
from ..protocol import Environment, Observation
from ..registry import check_range
from ..skills import builtin_notes
from .retrieval import open_retriever, read_jsonl

TOPICS = {
    **dict.fromkeys(("nq", "triviaqa"), "direct"),
    "popqa": "attribute",
    **dict.fromkeys(("hotpotqa", "2wiki", "2wikimultihopqa", "musique", "bamboogle"), "multi_hop"),
}
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class SearchQA(Environment):
    role = "You answer a question, with a search engine to look up what you do not know."
    request = (
        "Reason inside <think></think>. Then give exactly one of <search>a query</search> "
        "or <answer>the answer, in as few words as possible</answer>."
    )
    max_turns = 4
    history = 4
    success_reward = 1.0
    notes = builtin_notes("search_qa")
    worked_examples = (
        "Question: Which river flows through Turin?\n<think>I should look it up.</think><search>Turin river</search>",
        "Question: Which river flows through Turin?\n<information>[1] Turin lies on the Po.</information>\n"
        "<think>The passage names it.</think><answer>Po</answer>",
    )

    def __init__(
        self,
        train: dict[str, str],
        eval: dict[str, str] | None = None,
        corpus: str | None = None,
        index: str | None = None,
        url: str | None = None,
        passages: int = 3,
    ) -> None:
        check_range("passages", passages, 1)
        self.passages = passages
        self.questions = {
            split: {name: _read_questions(path) for name, path in files.items()}
            for split, files in (("train", train), ("eval", eval or {}))
        }
        self.retriever = open_retriever(corpus, index, url)

    def tasks(self, split: str) -> list[str]:
        return [f"{split}/{row}/{name}" for name, rows in self.questions[split].items() for row in range(len(rows))]

    def reset(self, task: str) -> Observation:
        split, row, name = task.split("/", 2)
        self.goal, self.answers = self.questions[split][name][int(row)]
        return Observation("")

    def step(self, action: str) -> Observation:
        if action.startswith("<answer>"):
            answer = normalize(first_block(action, "answer") or "")
            return Observation("", done=True, score=float(answer in map(normalize, self.answers)))
        query = first_block(action, "search")
        if not query:
            return Observation("That was neither a search nor an answer.")
        found = [f"[{rank}] {text}" for rank, text in enumerate(self.retriever.search(query, self.passages), 1)]
        return Observation("<information>" + ("\n".join(found) or "No results.") + "</information>")

    def category(self, task: str) -> str:
        return task.split("/", 2)[2]

    def topics(self, category: str, message: str) -> Sequence[str]:
        return [TOPICS.get(category.lower(), category)]

    def parse(self, response: str) -> tuple[str, bool]:
        return parse_search(response)

    def message(self, past: Sequence[tuple[str, str]], now: Observation) -> str:
        results = [*(text for text, _ in past), now.text]  # step n's result is observation n + 1
        steps = [f"Step {number}: {action}\n{results[number]}" for number, (_, action) in self.window(past)]
        count = f"Steps taken: {len(past)} of {self.max_turns}."
        return "\n".join([*self.preamble(), f"Question: {self.goal}", count, *steps, self.request])


def normalize(answer: str) -> str:
    return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split())


@lru_cache(maxsize=64)
def _read_questions(path: str) -> list[tuple[str, list[str]]]:
    questions = []
    for place, row in read_jsonl(path):
        question, answers = row.get("question"), row.get("golden_answers", row.get("answer"))
        answers = answers if isinstance(answers, list) else [answers]
        if not (answers and all(isinstance(text, str) for text in [question, *answers])):
            raise ValueError(f"{place} needs a 'question' string, and strings in 'golden_answers' or 'answer'")
        questions.append((str(question), answers))
    return questions
