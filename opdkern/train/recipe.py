"""Build a config from a YAML recipe and overrides."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import MISSING, asdict
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from opdkern.tasks.sources import read_text
from opdkern.train.config import Config
from opdkern.train.schema import default_of, missing, suggest

SHIPPED = {path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))}
SETTINGS = dict(Config.leaves())
_PATHS = [key for key, spec in SETTINGS.items() if spec.metadata.get("path")]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# PyYAML alone would read 1e-4 and None as text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"[Nn]one$"), None)


def parse_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{source}{line}: {error.problem}{_invisible_cause(text)}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{source}: {error}") from None


def load_recipe(recipe: str | Path, /, **overrides: Any) -> Config:
    """The config of a shipped recipe or a YAML file. Override a section's settings with a dict, or by dotted name."""
    return build(Config, read_recipe(recipe) | flatten(overrides))


def read_recipe(recipe: str | Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The settings that a recipe makes, by dotted name, over those of any recipe that it `extends`."""
    path = SHIPPED.get(str(recipe), Path(recipe).expanduser())
    if not path.is_file():
        hint = suggest(str(recipe), SHIPPED)
        raise ValueError(f"recipe {str(recipe)!r} is neither a file nor a shipped name ({', '.join(SHIPPED)}){hint}")
    if path.resolve() in extended_by:
        raise ValueError(f"{path} extends itself")
    written = parse_yaml(read_text(path), str(path))
    if not isinstance(written, dict):
        raise ValueError(f"{path} must hold 'setting: value' lines")

    inherited = {}
    if (base := written.pop("extends", None)) is not None:
        base = base if str(base) in SHIPPED else _beside(path, str(base))
        inherited = read_recipe(base, (*extended_by, path.resolve()))
    values = {"name": path.stem, **flatten(written)}
    for key in _PATHS:
        if isinstance(values.get(key), str):
            values[key] = _beside(path, values[key])
    if isinstance(function := values.get("grader.function"), str):
        values["grader.function"] = _with_file(function, partial(_beside, path))
    return inherited | values


def dump_recipe(config: Config) -> str:
    """A recipe that repeats the run, from any working directory and into a fresh folder."""
    values = asdict(config)
    del values["output"]
    for group, _, key in (name.rpartition(".") for name in _PATHS):
        section = values[group] if group else values
        section[key] = section[key] and _absolute(section[key])
    values["grader"]["function"] = config.grader.function and _with_file(config.grader.function, _absolute)
    return yaml.safe_dump(
        dict(sorted(values.items(), key=lambda item: isinstance(item[1], dict))), sort_keys=False, allow_unicode=True
    )


def check_name(key: str) -> None:
    if key not in SETTINGS:
        # The name of a whole group points to its first setting.
        names = [name for name in SETTINGS if name.startswith(f"{key}.")][:1] or [*SETTINGS, *Config.sections()]
        raise ValueError(f"unknown setting {key}{suggest(key, names)}")


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in values.items():
        if name not in Config.sections():
            entries = {str(name): value}
        elif isinstance(value, Mapping | None):
            entries = {f"{name}.{key}": item for key, item in (value or {}).items()}
        else:
            example = next(key for key in SETTINGS if key.startswith(f"{name}."))
            raise ValueError(f"{name} is a group of settings such as {example}, got {value!r}")
        for key, item in entries.items():
            check_name(key)
            if key in flat:
                raise ValueError(f"{key} is set twice")
            flat[key] = item
    return flat


def build(root: type[Config], flat: Mapping[str, Any]) -> Config:
    for key, spec in SETTINGS.items():
        if key not in flat and default_of(spec) is MISSING:
            raise missing(key, spec)

    def under(section: str) -> dict[str, Any]:
        return {key.rpartition(".")[2]: value for key, value in flat.items() if key.rpartition(".")[0] == section}

    sections: dict[str, Any] = {name: kind(**under(name)) for name, kind in Config.sections().items()}
    return root(**under(""), **sections)


def _invisible_cause(text: str) -> str:
    for number, line in enumerate(text.split("\n"), start=1):
        if re.match(r" *\t", line):
            return "; indent with spaces, not tabs"
        if "\xa0" in line:
            return f"; line {number} holds a no-break space, which YAML takes for a letter"
    return ""


def _beside(recipe: Path, name: str) -> str:
    return str(recipe.parent / name) if name and (recipe.parent / name).exists() else name


def _absolute(name: str) -> str:
    return str(path.resolve()) if (path := Path(name).expanduser()).exists() else name


def _with_file(function: str, change: Callable[[str], str]) -> str:
    """FILE.py:NAME with its file changed."""
    file, _, name = function.rpartition(":")
    return f"{change(file)}:{name}" if file.endswith(".py") else function
