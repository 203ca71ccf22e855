"""Skill notes: the hints that only the teacher sees."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path


def read_notes(path: str | Path) -> dict[str, str]:
    """Notes by topic, from a file in which each follows a `# topic` line."""
    before, *parts = re.split(r"^# +(.+)$", Path(path).expanduser().read_text("utf-8"), flags=re.MULTILINE)
    if before.strip() or not parts:
        raise ValueError(f"the notes file {path} must start with a line such as '# general'")
    return {parts[i].strip(): parts[i + 1].strip() for i in range(0, len(parts), 2)}


def builtin_notes(name: str) -> dict[str, str]:
    return read_notes(Path(__file__).parent / "notes" / f"{name}.md")


def skill_text(notes: Mapping[str, str], topics: Iterable[str]) -> str:
    """The general note, then those of the topics that have one."""
    return "\n\n".join(notes[topic] for topic in dict.fromkeys(["general", *topics]) if topic in notes)
