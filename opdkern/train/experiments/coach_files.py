"""Read the templates, examples and context that the settings name."""

import json
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from string import Template

from opdkern.methods.coach import Example, Reviewer
from opdkern.methods.coach.templates import DIRECTIVES, REQUESTS, TEACHER, checked_template
from opdkern.tasks.guidance import Context, as_context, rubrics_of
from opdkern.tasks.prompts import Prompt
from opdkern.tasks.sources import read_text
from opdkern.train.config import Config
from opdkern.train.data import file_of, read_rows


def load_reviewer(config: Config, wanted: str) -> Reviewer:
    tag = "score" if wanted == "critique" else wanted
    key = f"templates.{tag if tag in ('score', 'rubrics') else 'advice'}"
    fields = (["prompt"], []) if tag == "rubrics" else (["response"], ["prompt", "rubrics"])
    template = _template(config, key, REQUESTS[tag], *fields)
    rows = read_rows(config, "coach.examples") if config.coach.examples else []
    if not rows and f"<{tag}>" not in template.template.lower():
        raise ValueError(f"{key} must ask for the reply in <{tag}> tags, unless coach.examples shows them")
    return Reviewer(wanted, template, [_example(row, tag) for row in rows])


def load_teacher_template(config: Config) -> Template | None:
    if config.feedback.placement == "system":
        return None
    return _template(config, "templates.teacher", TEACHER[config.feedback.kind], ["context", "prompt"])


def load_context(config: Config) -> Context:
    if config.feedback.context is None:
        return ""
    path = file_of(config, "feedback.context")
    if path.suffix.lower() not in (".txt", ".md", ".json"):
        raise ValueError(f"{path}: feedback.context must end in .txt, .md or .json")
    try:
        value = json.loads(read_text(path)) if path.suffix.lower() == ".json" else read_text(path)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
    if not (context := as_context(value, str(path))):
        raise ValueError(f"{path} holds no context")
    return context


def _template(config: Config, key: str, default: str, required: Sequence[str], others: Sequence[str] = ()) -> Template:
    path: Path | None = attrgetter(key)(config) and file_of(config, key)
    text = read_text(path).strip() if path else default
    try:
        return checked_template(text, required, others)
    except ValueError as error:
        raise ValueError(f"{key} {str(path)!r}: {error}") from None


def _example(row: Prompt, tag: str) -> Example:
    needed = [] if tag == "rubrics" else ["response", "analysis", "score", tag]
    values = {key: "" if row.fields.get(key) is None else str(row.fields[key]) for key in needed}
    values["rubrics"] = rubrics_of(row)
    if absent := [key for key, value in values.items() if not value.strip()]:
        raise ValueError(f"{row.place}: an example for coach.examples needs {absent[0]!r}")
    if tag == "category" and values[tag] not in DIRECTIVES:
        raise ValueError(f"{row.place}: category must be one of {', '.join(DIRECTIVES)}, got {values[tag]!r}")
    advice = values.pop(tag) if tag in ("experience", "category") else ""
    return Example(row.messages, advice=advice, **values)
