"""Find run folders, and read their settings, curves and alarms."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from opdkern.report.logs import Row, read_log

Curve = dict[int, float]  # by step


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    settings: dict[str, Any]  # by dotted name
    curves: dict[str, Curve]
    steps: list[int]  # those logged so far
    alarms: list[Row]


def read_runs(paths: Sequence[str | Path]) -> list[Run]:
    """Each path is a run folder or a folder of them. Runs are named by what tells their paths apart."""
    folders = list(dict.fromkeys(folder.resolve() for path in paths for folder in _folders(Path(path).expanduser())))
    if not folders:
        raise ValueError("a report needs at least one run folder")
    distinct = len({folder.name for folder in folders}) == len(folders)
    root = None if distinct else os.path.commonpath([folder.parent for folder in folders])
    return [_read(folder, folder.relative_to(root or folder.parent).as_posix()) for folder in folders]


def differing_settings(runs: Sequence[Run]) -> list[str]:
    """Of the settings that all the runs have, those on which they disagree."""
    first, *others = (run.settings for run in runs)
    shared = [key for key in first if key != "name" and all(key in other for other in others)]
    return [key for key in shared if any(other[key] != first[key] for other in others)]


def _folders(path: Path) -> list[Path]:
    if not path.is_dir():
        raise ValueError(f"{path} is not a folder")
    if (path / "config.yaml").is_file():
        return [path]
    if inside := sorted(file.parent for file in path.glob("*/config.yaml")):
        return inside
    raise ValueError(f"{path} is not a run folder and holds none: there is no config.yaml")


def _read(folder: Path, name: str) -> Run:
    curves: dict[str, Curve] = defaultdict(dict)
    steps = set()
    for row in read_log(folder, "metrics"):
        steps.add(step := row.pop("step"))
        for metric, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                curves[metric][step] = value
    alarms = list(read_log(folder, "alarms"))
    return Run(name, folder, _settings(folder / "config.yaml"), dict(curves), sorted(steps), alarms)


def _settings(path: Path) -> dict[str, Any]:
    """Without free-form mappings, such as a server's request options: they may hold keys, and reports get shared."""
    try:
        written = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(written, dict) or "student" not in written:
        raise ValueError(f"{path} is not the config of a run")
    flat: dict[str, Any] = {}
    for name, value in written.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return {key: value for key, value in flat.items() if not isinstance(value, dict)}
