"""What a row may hold besides its prompt: rubrics for the coach, or a context for the teacher."""

from typing import Any

from opdkern.tasks.columns import Message, as_messages
from opdkern.tasks.prompts import Prompt

Context = str | list[Message]
RUBRIC_KEYS = ("rubrics", "rubric_list_string")  # the second is the Coach paper's release


def rubrics_of(prompt: Prompt) -> str:
    """The row's rubrics as text, which is empty if it has none."""
    value = next(filter(None, map(prompt.fields.get, RUBRIC_KEYS)), "")
    if isinstance(value, str):
        return value.strip()
    items = value if isinstance(value, list) else [value]
    return "\n".join(f"- {_rubric_line(item, prompt.place)}" for item in items)


def as_context(value: Any, place: str) -> Context:
    """Text, a list of lessons as text, or messages. Empty if there is none."""
    if value is None or isinstance(value, str):
        return (value or "").strip()
    if not isinstance(value, list):
        raise ValueError(f"{place}: a context must be text, a list of texts or a list of messages, got {value!r}")
    if all(isinstance(item, str) for item in value):
        return "\n".join(f"- {lesson.strip()}" for lesson in value if lesson.strip())
    try:
        return as_messages(value)
    except ValueError as error:
        raise ValueError(f"{place}: in the context, {error}") from None


def _rubric_line(item: Any, place: str) -> str:
    if isinstance(item, str) and item.strip():
        return item.strip()
    if not (isinstance(item, dict) and isinstance(item.get("description"), str) and item["description"].strip()):
        raise ValueError(f"{place}: a rubric must be text, or an object with text under 'description', got {item!r}")
    weight = "" if item.get("weight") is None else f"(weight {item['weight']})"
    label = f"{item.get('title') or ''} {weight}".strip()
    return f"{label}: {item['description']}" if label else item["description"]
