"""Signs that a run is failing while its loss improves. Each is a function of the metrics so far."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median, stdev
from typing import NamedTuple

from opdkern.report.logs import Row

_SHORT, _LONG = 5, 25  # steps in a window: the first sees a sudden change, the second a slow one
_CLEAR, _LIKELY = 5, 2  # standard errors. The main sign must be clear, since it is tested at every step.
_MEDIAN_JUMP = 0.954  # between two normal values, in standard deviations
_CUT_OFF_RISE = 0.15
_SHRUNK = 1 / 3
_UNWANTED_STOP, _FORBIDDEN_STOP = -1, -10  # nats


class Estimate(NamedTuple):
    mean: float
    error: float


def estimate(rows: Sequence[Row], name: str) -> Estimate:
    """A metric's mean over some steps. Without two values it is NaN, which fails every comparison."""
    values = _values(rows, name)
    if len(values) < 2:
        return Estimate(math.nan, math.nan)
    # The spread around the mean would count the very change that is sought as noise.
    noise = median(abs(later - value) for value, later in pairwise(values)) / _MEDIAN_JUMP
    mean, variance = fmean(values), noise**2 / len(values)
    if name == "cut_off_fraction":  # a few small batches can agree by chance
        responses = sum(row.get("responses", 1) for row in rows)
        share = (mean * responses + 1) / (responses + 2)
        variance = max(variance, share * (1 - share) / responses)
    return Estimate(mean, math.sqrt(variance))


class Change(NamedTuple):
    before: float
    after: float
    error: float

    def rose(self, errors: float = 0) -> bool:
        return self.after - self.before > errors * self.error

    def fell(self, errors: float) -> bool:
        return self.before - self.after > errors * self.error


@dataclass(frozen=True)
class Windows:
    earlier: Sequence[Row]
    latest: Sequence[Row]

    def __getitem__(self, name: str) -> Change:
        before, after = estimate(self.earlier, name), estimate(self.latest, name)
        return Change(before.mean, after.mean, math.hypot(before.error, after.error))

    @property
    def quality(self) -> Change:
        """A grader's verdicts, or else a coach's scores."""
        return self["accuracy" if "accuracy" in self.latest[-1] else "reward"]

    @property
    def since(self) -> str:
        return f"since steps {self.earlier[0]['step']}-{self.earlier[-1]['step']}"


def endless_exploration(history: Sequence[Row]) -> str | None:
    for windows in _comparisons(history):
        cut = windows["cut_off_fraction"]
        padded = cut.rose(_CLEAR) and cut.after - cut.before >= _CUT_OFF_RISE and windows["response_length"].rose()
        if padded and windows["advantage/response_mean"].rose() and not windows.quality.rose():
            advice = "loss.regulation clip on the sampled loss, or a higher sampling.max_tokens if the text is sound"
            if windows["advantage/stop"].before < _FORBIDDEN_STOP:
                advice = "the teacher's chat template (prompts.template), since it all but rules out the student's stop"
            return (
                f"Responses are running to the length limit ({cut.before:.0%} to {cut.after:.0%} cut off "
                f"{windows.since}) while the mean advantage rises, so padding may be paying off: try {advice}."
            )
    return None


def abrupt_degeneration(history: Sequence[Row]) -> str | None:
    for windows in _comparisons(history):
        length = windows["response_length_median"]
        stubs = length.fell(_CLEAR) and length.after <= _SHRUNK * length.before
        if not (stubs and windows["cut_off_fraction"].after < 0.5 and windows["advantage/response_mean"].rose()):
            continue
        # Brevity alone may be the very thing that the teacher is teaching.
        worse, unwanted = windows.quality.fell(_LIKELY), windows["advantage/stop"].after < _UNWANTED_STOP
        if worse or (unwanted and not windows.quality.rose()):
            return (
                f"Responses have collapsed (a median of {length.before:.0f} to {length.after:.0f} tokens "
                f"{windows.since}) and {'score worse' if worse else 'stop where the teacher would go on'} while the "
                "mean advantage rises: go back to before the fall, and try loss.regulation log_scale on the sampled "
                "loss or a lower optimizer.lr."
            )
    return None


def misleading_teacher(history: Sequence[Row]) -> str | None:
    """Only a lasting deficit counts: a good run may start below zero and rise."""
    recent = history[-_LONG:]
    values = _values(recent, "informativeness")
    if len(recent) < _LONG or len(values) < _LONG / 2:
        return None
    mean, error = fmean(values), stdev(values) / math.sqrt(len(values))
    trend = Windows(recent[: _LONG // 2], recent[_LONG // 2 :])["informativeness"]
    recovering = trend.after > trend.before / 2
    if mean < -_CLEAR * error and not recovering:
        return (
            f"The teacher favours wrong answers over right ones (informativeness {mean:.2g}, standard error "
            f"{error:.2g}, over the last {_LONG} steps), so accuracy may stall: unless that rises, try another "
            "teacher, ranked with `opdkern probe`."
        )
    return None


ALARMS: dict[str, Callable[[Sequence[Row]], str | None]] = {
    "endless exploration": endless_exploration,
    "abrupt degeneration": abrupt_degeneration,
    "misleading teacher": misleading_teacher,
}


def _values(rows: Sequence[Row], name: str) -> list[float]:
    return [row[name] for row in rows if row.get(name) is not None]


def _comparisons(history: Sequence[Row]) -> Iterator[Windows]:
    """The latest window against those 1, 2, 4... windows back, and the run's first."""
    for size in (_SHORT, _LONG):
        room = len(history) - size
        if room >= size:
            starts = [room - (size << power) for power in range((room // size).bit_length())]
            yield from (Windows(history[start : start + size], history[room:]) for start in dict.fromkeys([*starts, 0]))
