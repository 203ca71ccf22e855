"""Build a config from a YAML recipe and overrides."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import MISSING, asdict
from pathlib import Path
from typing import Any

import yaml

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
        raise ValueError(f"{source}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{source}: {error}") from None


def load_recipe(recipe: str | Path, /, **overrides: Any) -> Config:
    """The config of a shipped recipe or a YAML file. Override a section's settings with a dict, or by dotted name."""
    path = SHIPPED.get(str(recipe), Path(recipe))
    if not path.is_file():
        hint = suggest(str(recipe), SHIPPED)
        raise ValueError(f"recipe {str(recipe)!r} is neither a file nor a shipped name ({', '.join(SHIPPED)}){hint}")
    try:
        written = parse_yaml(path.read_text(encoding="utf-8-sig"), str(path))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not isinstance(written, dict):
        raise ValueError(f"{path} must hold 'setting: value' lines")

    values = {"name": path.stem, **_flatten(written)}
    for key in _PATHS:
        if isinstance(values.get(key), str) and (path.parent / values[key]).exists():
            values[key] = path.parent / values[key]
    return _build(values | _flatten(overrides))


def dump_recipe(config: Config) -> str:
    """A recipe that repeats the run, from any working directory and into a fresh folder."""
    values = asdict(config)
    del values["output"]
    for group, _, key in (name.rpartition(".") for name in _PATHS):
        section = values[group] if group else values
        if section[key] is not None and Path(section[key]).expanduser().exists():
            section[key] = str(Path(section[key]).expanduser().resolve())
    return yaml.safe_dump(
        dict(sorted(values.items(), key=lambda item: isinstance(item[1], dict))), sort_keys=False, allow_unicode=True
    )


def check_name(key: str) -> None:
    if key not in SETTINGS:
        names = [name for name in (*SETTINGS, *Config.sections()) if name != key]
        raise ValueError(f"unknown setting {key}{suggest(key, names)}")


def _flatten(values: Mapping[str, Any]) -> dict[str, Any]:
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


def _build(flat: Mapping[str, Any]) -> Config:
    for key, spec in SETTINGS.items():
        if key not in flat and default_of(spec) is MISSING:
            raise missing(key, spec)

    def under(section: str) -> dict[str, Any]:
        return {key.rpartition(".")[2]: value for key, value in flat.items() if key.rpartition(".")[0] == section}

    sections: dict[str, Any] = {name: kind(**under(name)) for name, kind in Config.sections().items()}
    return Config(**under(""), **sections)
