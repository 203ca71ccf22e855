"""Dataclasses of settings that check their values against their annotations."""

import difflib
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, Field, field, fields
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Union, get_args, get_origin

_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    tuple: "a pair of numbers",
    NoneType: "null",
}


def setting(
    default: Any, help: str, *, above: float | None = None, at_least: float | None = None, path: bool = False
) -> Any:
    """A dataclass field with its help text and lower bound. `MISSING` as the default makes it required.

    A `path` may name a file or folder: one is looked for beside the recipe first, and is saved as an absolute path.
    """
    return field(default=default, metadata={"help": help, "above": above, "at_least": at_least, "path": path})


class Settings:
    """Base of the config dataclasses."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    prefix: ClassVar[str] = ""  # what the user writes before a field's name

    def __post_init__(self) -> None:
        for spec in fields(self):
            key, given = self.prefix + spec.name, getattr(self, spec.name)
            value = _convert(given, spec.type)
            if value is MISSING:
                choices = [c for kind in alternatives(spec.type) for c in get_args(kind) if isinstance(c, str)]
                raise ValueError(f"{key} must be {describe(spec.type)}, got {given!r}{suggest(str(given), choices)}")
            above, at_least = spec.metadata.get("above"), spec.metadata.get("at_least")
            if value is not None and above is not None and value <= above:
                raise ValueError(f"{key} must be above {above}, got {given!r}")
            if value is not None and at_least is not None and value < at_least:
                raise ValueError(f"{key} must be at least {at_least}, got {given!r}")
            object.__setattr__(self, spec.name, value)

    @classmethod
    def sections(cls) -> dict[str, type["Settings"]]:
        kinds = {spec.name: spec.type for spec in fields(cls)}
        return {name: kind for name, kind in kinds.items() if Settings in getattr(kind, "__bases__", ())}  # type: ignore[misc]

    @classmethod
    def leaves(cls) -> Iterator[tuple[str, Field[Any]]]:
        """Every setting, under its dotted name."""
        sections = cls.sections()
        for spec in fields(cls):
            yield from sections[spec.name].leaves() if spec.name in sections else [(cls.prefix + spec.name, spec)]


def default_of(spec: Field[Any]) -> Any:
    return spec.default if spec.default_factory is MISSING else spec.default_factory()


def missing(key: str, spec: Field[Any]) -> ValueError:
    return ValueError(f"{key} is required ({spec.metadata['help']}): set it in the recipe or pass --{key}")


def alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def describe(annotation: Any) -> str:
    names: list[str] = []
    for kind in alternatives(annotation):
        base = get_origin(kind) or kind
        names += get_args(kind) if base is Literal else [_TYPE_NAMES.get(base) or f"a {base.__name__}"]
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def suggest(word: str, names: Iterable[str]) -> str:
    """A did-you-mean, or nothing. A name's last part counts too, so `lr` finds `optimizer.lr`."""

    def likeness(name: str) -> float:
        return max(difflib.SequenceMatcher(None, word.lower(), form).ratio() for form in (name, name.split(".")[-1]))

    best = max(names, key=likeness, default=None)
    return f"; did you mean {best}?" if best and likeness(best) >= 0.6 else ""


def _convert(value: Any, annotation: Any) -> Any:
    """The value as the annotated type, or `MISSING` if it is not one."""
    for kind in alternatives(annotation):
        base = get_origin(kind) or kind
        if base is Literal:
            if value in get_args(kind):
                return value
        elif base is float:
            if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
                return float(value)
        elif base is tuple:
            if isinstance(value, list | tuple) and len(value) == len(get_args(kind)):
                items = tuple(map(_convert, value, get_args(kind)))
                return MISSING if MISSING in items else items
        elif base is str:
            if isinstance(value, str | os.PathLike) and str(value).strip():
                return str(value)
        elif type(value) is base:
            return value
    return MISSING
