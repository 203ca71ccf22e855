"""From a recipe's name and options to an environment."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from .protocol import Environment
from .skills import read_notes

BUILT_IN = {
    "alfworld": ".adapters.alfworld:ALFWorld",
    "search-qa": ".adapters.search_qa:SearchQA",
    "textworld": ".adapters.textworld:TextWorld",
    "trail": ".trail:Trail",
    "webshop": ".adapters.webshop:WebShop",
}
SHARED_OPTIONS = {"max_turns": "int", "history": "int", "examples": "int | list", "notes": "str"}
_JSON_TYPES = {"None", "bool", "int", "float", "str", "list", "dict"}


def make_environment(name: str, options: Mapping[str, Any] | None = None) -> Environment:
    """Build a built-in environment, or `module:Class`, in this process."""
    kind = _find_class(name)
    parameters = inspect.signature(kind).parameters.values()
    own = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    types = {**SHARED_OPTIONS, **{key: inspect.formatannotation(p.annotation) for key, p in own.items()}}
    options = dict(options or {})
    for key, value in options.items():
        if key in types:
            _check_type(f"option {key!r} of {name}", value, types[key])
        elif not takes_any:
            raise ValueError(f"{name} has no option {key!r}; it takes {', '.join(sorted(types))}")
    missing = [key for key, p in own.items() if p.default is p.empty and key not in options]
    if missing:
        raise ValueError(f"{name} needs the option {missing[0]!r}")
    shared = {key: options.pop(key) for key in SHARED_OPTIONS if key in options and key not in own}
    environment = kind(**options)
    _apply_shared(environment, shared)
    return environment


def _find_class(name: str) -> type[Environment]:
    module, _, attribute = BUILT_IN.get(name, name).partition(":")
    if not (module and attribute):
        raise ValueError(f"unknown environment {name!r}; give module:Class or one of {', '.join(BUILT_IN)}")
    kind = getattr(import_module(module, __package__), attribute, None)
    if not (isinstance(kind, type) and issubclass(kind, Environment)):
        raise ValueError(f"{module} has no subclass of Environment named {attribute!r}")
    return kind


def _check_type(what: str, value: object, annotation: str) -> None:
    """Compare names, since older Pythons cannot evaluate `int | None`. Other than JSON's types pass unchecked."""
    allowed = re.sub(r"\[.*?\]", "", annotation.strip("'")).split(" | ")
    actual = "None" if value is None else type(value).__name__
    if _JSON_TYPES.issuperset(allowed) and actual not in allowed and not (actual == "int" and "float" in allowed):
        raise TypeError(f"{what} must be {' or '.join(allowed)}, got {value!r}")


def _apply_shared(environment: Environment, options: Mapping[str, Any]) -> None:
    for key, least in (("max_turns", 1), ("history", 0)):
        if key in options:
            check_range(key, options[key], least)
            setattr(environment, key, options[key])
    if "notes" in options:
        environment.notes = read_notes(options["notes"])
    if "examples" in options:
        examples = options["examples"]
        if isinstance(examples, int):
            check_range("examples", examples, 0, len(environment.worked_examples))
            examples = environment.worked_examples[:examples]
        environment.examples = examples


def check_range(name: str, value: float, least: float, most: float | None = None) -> None:
    if not (value >= least and (most is None or value <= most)):
        limits = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {limits}, got {value!r}")
