"""The rows of a file or a Hub data set, each with its place. A local file is read afresh every time."""

import json
import re
from collections.abc import Iterable, Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from opdkern.tasks.columns import Columns, folded
from opdkern.tasks.spreadsheets import read_csv

Rows = Iterator[tuple[str, Any]]
HUB = "hf:"
SPREADSHEETS = (".csv", ".tsv")
_HUB_NAME = re.compile(r"hf:(?P<path>[\w.-]+/[\w.-]+)(?::(?P<name>[^:\[]+))?:(?P<split>.+)")
_VALUE_START = re.compile(r"\S")


def read_source(source: str, columns: Columns) -> Rows:
    if source.startswith(HUB):
        return _from_hub(source)
    if Path(source).is_dir():
        return _from_folder(source)
    suffix = Path(source).suffix.lower()
    if suffix == ".parquet":
        return _from_parquet(source)
    if suffix in SPREADSHEETS:
        return read_csv(read_text(source), source, columns)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _from_json(source, columns)
    if suffix == ".txt":
        lines = enumerate(read_text(source).split("\n"), start=1)
        return ((f"{source}, line {number}", line.strip()) for number, line in lines if line.strip())
    raise ValueError(f"{source}: a prompt file must end in .jsonl, .json, .csv, .tsv, .parquet or .txt")


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8") from None


def _from_json(path: str, columns: Columns) -> Rows:
    """A row a line, or one array of rows, whatever the file's name: `Dataset.to_json` writes the first to .json."""
    values = list(_json_values(path))
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, dict) and not any(folded(key) in columns.prompt_names for key in whole):
        lists = [value for value in whole.values() if isinstance(value, list)]
        whole = lists[0] if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]) else None
    if isinstance(whole, list) and not any(isinstance(item, dict) and "role" in item for item in whole):
        return _numbered(path, whole)
    return iter(values)


def _json_values(path: str) -> Rows:
    text, decoder = read_text(path), json.JSONDecoder()
    line, counted, end = 1, 0, 0
    while start := _VALUE_START.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise ValueError(f"{path}, line {line}: not JSON ({error.msg.removesuffix(' at')} at {where})") from None
        yield f"{path}, line {line}", value


def _from_parquet(path: str) -> Rows:
    pyarrow, parquet = _library("pyarrow", path), import_module("pyarrow.parquet")
    try:
        return _numbered(path, parquet.ParquetFile(path).read().to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def _from_folder(path: str) -> Rows:
    datasets = _library("datasets", path)
    try:
        table = datasets.load_from_disk(path)
    except (OSError, ValueError):
        raise ValueError(f"{path} is a folder that `save_to_disk` did not write; name a file in it") from None
    if isinstance(table, dict):
        raise ValueError(f"{path} holds several splits; name one: {', '.join(str(Path(path, s)) for s in table)}")
    return _numbered(path, table.to_list())


def _from_hub(source: str) -> Rows:
    if not (match := _HUB_NAME.fullmatch(source)):
        raise ValueError(f"{source}: write a Hub data set as hf:OWNER/NAME:SPLIT or hf:OWNER/NAME:SUBSET:SPLIT")
    datasets = _library("datasets", source)
    try:
        return _numbered(source, datasets.load_dataset(**match.groupdict()).to_list())
    except Exception as error:  # the Hub client, fsspec and Arrow each raise their own
        raise ValueError(f"{source} cannot be loaded: {error}") from error


def _numbered(source: str, rows: Iterable[Any]) -> Rows:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, start=1))


def _library(name: str, source: str) -> Any:
    if find_spec(name) is None:
        raise ValueError(f"reading {source} needs {name}: pip install 'opdkern[train]'")
    return import_module(name)
