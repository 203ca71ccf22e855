"""The geometry of a line chart, in the unit square with y upwards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from opdkern.report.runs import Run

_MOST_POINTS = 150


class Point(NamedTuple):
    step: float
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]

    def __call__(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Line:
    number: int  # the run's, which sets the colour
    run: Run
    points: list[Point]
    last: float

    @property
    def has_band(self) -> bool:
        return any(point.low < point.high for point in self.points)


@dataclass(frozen=True)
class Chart:
    metric: str
    lines: list[Line]
    x: Axis
    y: Axis


def chart(metric: str, runs: Sequence[Run]) -> Chart:
    lines = [
        Line(number, run, _points(run, metric), curve[max(curve)])
        for number, run in enumerate(runs)
        if (curve := run.curves.get(metric))
    ]
    points = [point for line in lines for point in line.points]
    end = max(1, *(line.run.steps[-1] for line in lines))
    steps = Axis(0, end, list(range(0, end + 1, max(1, int(_round_up(end / 5))))))
    return Chart(metric, lines, steps, _axis(min(p.low for p in points), max(p.high for p in points)))


def _points(run: Run, metric: str) -> list[Point]:
    """The band is one standard error. A long curve is averaged, and its band then covers the extremes too."""
    errors = run.curves.get(f"{metric}_se", {})
    points = [
        Point(step, value, value - errors.get(step, 0), value + errors.get(step, 0))
        for step, value in sorted(run.curves[metric].items())
    ]
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (zip(*points[start : start + size], strict=True) for start in range(0, len(points), size))
    return [Point(fmean(steps), fmean(values), min(lows), max(highs)) for steps, values, lows, highs in groups]


def _axis(low: float, high: float) -> Axis:
    if high - low <= 1e-3 * max(abs(low), abs(high)):  # flat, as far as the labels could tell
        low, high = (min(0, low), max(0, high)) if high else (0, 1)
    gap = _round_up((high - low) / 4)
    ticks = [count * gap for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
    return Axis(ticks[0], ticks[-1], ticks)


def _round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= value)
