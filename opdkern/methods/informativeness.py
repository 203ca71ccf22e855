"""Whether a teacher's signal favours right answers."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple


class Informativeness(NamedTuple):
    value: float | None  # None unless there are both right and wrong answers
    standard_error: float | None  # None unless there are two of each
    right: int
    wrong: int


def informativeness(mean_advantages: Sequence[float], grades: Sequence[float]) -> Informativeness:
    """The responses' mean raw advantage among right answers, less that among wrong ones. Right is a grade over 0.5."""
    pairs = list(zip(mean_advantages, grades, strict=True))
    right, wrong = ([mean for mean, grade in pairs if (grade > 0.5) == side] for side in (True, False))
    fewest = min(len(right), len(wrong))
    value = fmean(right) - fmean(wrong) if fewest else None
    error = math.sqrt(variance(right) / len(right) + variance(wrong) / len(wrong)) if fewest > 1 else None
    return Informativeness(value, error, len(right), len(wrong))
