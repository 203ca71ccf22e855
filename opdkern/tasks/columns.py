"""Find a row's prompt and answer, in the layouts of TRL and verl or under the user's own names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")
PROMPT_COLUMNS = ("prompt", "messages", "conversations", "problem", "question", "chosen")
ANSWER_COLUMNS = ("answer", "reward_model.ground_truth", "ground_truth", "solution")
_COACH_COLUMNS = ("rubrics", "rubric_list_string", "context", "response", "analysis", "score", "experience", "category")
_KNOWN = {*PROMPT_COLUMNS, *ANSWER_COLUMNS, *_COACH_COLUMNS}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Columns:
    """Where the prompt and the answer are. None is the first of the usual columns that the row fills."""

    prompt: str | None = None
    answer: str | None = None
    graded: bool = False  # whether a grader will read the answers

    @property
    def prompt_names(self) -> tuple[str, ...]:
        return (folded(self.prompt),) if self.prompt else PROMPT_COLUMNS

    def answer_of(self, row: Mapping[str, Any]) -> Any:
        if self.answer and _lookup(row, self.answer) is None:
            raise ValueError(f"nothing under {self.answer!r} (columns.answer); the row has {list(row)}")
        values = (_lookup(row, name) for name in ([self.answer] if self.answer else ANSWER_COLUMNS))
        return next((value for value in values if value not in (None, "")), None)

    def messages_of(self, row: Any) -> list[Message]:
        value = self._prompt_of(row) if isinstance(row, dict) else row
        if isinstance(value, str):
            value = [{"role": "user", "content": value}]
        if not isinstance(value, list):
            raise ValueError(f"a prompt must be text or a list of messages, got {value!r}")
        messages = as_messages(value)
        # Supervised data sets end with a reference answer. Here the student writes its own.
        if messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages or not messages[-1]["content"].strip():
            raise ValueError("the prompt is empty")
        return messages

    def _prompt_of(self, row: Mapping[str, Any]) -> Any:
        found = {name: value for name in self.prompt_names if (value := _lookup(row, name)) is not None}
        if not self.prompt and isinstance(found.get("chosen"), str):  # as text, it runs on into the response
            del found["chosen"]
        if list(found)[:2] == ["problem", "question"] and found["problem"] != found["question"]:
            raise ValueError("both 'problem' and 'question' could be the prompt; name one in columns.prompt")
        if found:
            return next(iter(found.values()))
        if any(folded(key) in self.prompt_names and value is None for key, value in row.items()):
            return ""
        raise ValueError(self.no_prompt_among(list(row)))

    def no_prompt_among(self, names: list[str]) -> str:
        if self.prompt:
            return f"no column {self.prompt!r} (columns.prompt) among {names}"
        return f"no column prompt, messages, problem or question among {names}; name yours in columns.prompt"


def folded(name: str) -> str:
    return name.strip().casefold()


def tidied(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row with the columns that we know under their usual spelling."""
    tidy = {}
    for key, value in row.items():
        name = folded(key) if folded(key) in _KNOWN else key
        if name in tidy:
            raise ValueError(f"two columns are called {name!r}")
        tidy[name] = value
    return tidy


def as_messages(items: list[Any]) -> list[Message]:
    """Messages in OpenAI's or ShareGPT's form, as a chat template takes them."""
    messages = []
    for item in items:
        # A table gives every message the keys of all the others, as nulls.
        message = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
        if isinstance(speaker := message.get("from"), str):
            message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}
        if isinstance(parts := message.get("content"), list) and all(map(_is_text_part, parts)):
            message["content"] = "".join(part["text"] for part in parts)
        if not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise ValueError(f"a message needs text under 'role' and 'content', got {item!r:.200}")
        if message["role"] not in ROLES:  # a template would silently print it, or leave the message out
            raise ValueError(f"role must be one of {', '.join(ROLES)}, got {message['role']!r}")
        messages.append(message)
    return messages


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _lookup(row: Any, name: str) -> Any:
    """The value under a name in any letter case. A dot reaches into a nested object."""
    if not isinstance(row, Mapping):
        return None
    if name in row:
        return row[name]
    values = {folded(key): value for key, value in row.items()}
    outer, dot, inner = (name := folded(name)).partition(".")
    return _lookup(values.get(outer), inner) if dot and name not in values else values.get(name)
