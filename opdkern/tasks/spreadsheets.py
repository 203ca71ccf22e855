"""Read CSV as spreadsheets save it. Cells stay text, so that 007 is not 7."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from opdkern.tasks.columns import Columns, folded

# The first stands for none: in a file of one column, a comma is part of the prompt.
_DELIMITERS = "\x1f,;\t|"
_MOST_TITLE_LINES = 10
_NESTED = re.compile(r"""\[\s*\{\s*["'](role|content|from|title|description)["']""")


def read_csv(text: str, path: str, columns: Columns) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place. The header is the first line that names the prompt's column."""
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter, first_line = _find_header(text, path, columns)
    records = ((line, cells) for line, cells in _records(text, path, delimiter) if line >= first_line)
    _, header = next(records)
    names = [folded(name) for name in header if name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{path}, line {first_line}: two columns are called {repeated[0]!r}")

    width = max(index for index, name in enumerate(header) if name) + 1
    for line, cells in records:
        place = f"{path}, line {line}"
        if len(cells) == 1 < len(names):  # a footer, another delimiter, or a line break outside quotes
            raise ValueError(f"{place}: {cells[0][:60]!r} has no {delimiter!r} in it, so it is not a row of this table")
        if any(cells[width:]):
            raise ValueError(
                f"{place}: more cells than the header has; put quotes around text with {delimiter!r} in it"
            )
        if cells != header:  # files that were joined repeat it
            yield place, {name: _value(cell, place) for name, cell in zip(header, cells, strict=False) if name}


def _records(text: str, path: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f'{path}, line {line}: a quote is out of place ({error}); write " in a cell as ""') from None


def _find_header(text: str, path: str, columns: Columns) -> tuple[str, int]:
    top = list(islice(((n, line) for n, line in enumerate(io.StringIO(text), 1) if line.strip()), _MOST_TITLE_LINES))
    splits = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in top
        for delimiter in _DELIMITERS
    ]
    for number, delimiter, cells in splits:
        if any(folded(cell) in columns.prompt_names for cell in cells):
            return delimiter, number
    number, _, cells = max(splits[: len(_DELIMITERS)], key=lambda split: len(split[2]))
    raise ValueError(f"{path}, line {number}: {columns.no_prompt_among(cells)}")


def _value(cell: str, place: str) -> Any:
    """A list of messages or rubrics is saved as JSON or, by pandas, as a Python literal."""
    if not _NESTED.match(cell):
        return cell
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except (ValueError, SyntaxError):
            continue
    raise ValueError(f"{place}: a cell starts like a list of messages but is not JSON: {cell[:60]!r}")
