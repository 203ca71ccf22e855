"""Fill the page's templates, and write it."""

import json
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

import opdkern
from opdkern.report import charts, examples, metrics
from opdkern.report.runs import Run, differing_settings, read_runs

STEPS, EXAMPLES = 5, 8
_MARK = '<meta name="generator" content="opdkern report">'
_LONGEST_TEXT = 3000
_DARKEST = 8  # the advantage at which a token's colour is full


def write_report(
    paths: Sequence[str | Path], output: str | Path | None = None, *, steps: int = STEPS, examples: int = EXAMPLES
) -> Path:
    """Write the page, by default into a single run's folder or else the working directory, and return its path."""
    if min(steps, examples) < 0:
        raise ValueError(f"steps and examples must be at least 0, got {steps} and {examples}")
    runs = read_runs(paths)
    path = Path(output).expanduser() if output else (runs[0].folder if len(runs) == 1 else Path()) / "report.html"
    if path.is_dir():
        raise ValueError(f"output {path} is a folder; name a file, such as {path / 'report.html'}")
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(500)) and _MARK.encode() not in start:
                raise ValueError(f"{path} exists and is not a report; choose another output")
    page = render(runs, steps, examples)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8", errors="replace")  # JSON can hold half of a surrogate pair
    return path


def render(runs: Sequence[Run], steps: int, rows: int) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("assets")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "shade": shade, "shortened": shortened, "setting": _setting}
    environment.globals |= {
        "titles": metrics.TITLES,
        "chart_of": partial(charts.chart, runs=runs),
        "compared": len(runs),
    }
    return environment.get_template("page.html").render(
        mark=_MARK,
        version=opdkern.__version__,
        runs=runs,
        outcomes=metrics.outcomes(runs),
        leading=metrics.leading(runs),
        others=metrics.others(runs),
        differing=differing_settings(runs),
        steps=[examples.example_steps(run, steps, rows) for run in runs],
        held_out=[examples.held_out(run, rows) for run in runs],
    )


def figure(value: float, digits: int = 3) -> str:
    """Without an exponent where the whole number is short."""
    return f"{value:.0f}" if 10**digits <= abs(value) + 0.5 < 1e6 else f"{value + 0:.{digits}g}"


def shade(value: float) -> str:
    """The CSS classes of a signed value. Its strength is on a log scale, so that one outlier hides nothing."""
    if math.isnan(value):
        return "unknown"
    strength = round(6 * min(1, math.log1p(abs(value)) / math.log1p(_DARKEST)))
    return f"{'up' if value > 0 else 'down'} s{strength}" if strength else ""


def shortened(text: str) -> str:
    half, extra = _LONGEST_TEXT // 2, len(text) - _LONGEST_TEXT
    return text if extra <= 0 else f"{text[:half]} [... {extra} characters left out ...] {text[-half:]}"


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
