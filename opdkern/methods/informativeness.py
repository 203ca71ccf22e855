"""Whether a teacher's signal favours right answers."""

import math
from collections.abc import Hashable, Sequence
from statistics import fmean, variance
from typing import NamedTuple

from opdkern.tasks.scores import Estimate, is_right


class Informativeness(NamedTuple):
    value: float | None  # None unless there are both right and wrong answers
    standard_error: float | None  # None unless there are two of each
    right: int
    wrong: int

    @property
    def estimate(self) -> Estimate | None:
        return None if self.value is None else Estimate(self.value, self.standard_error)


def informativeness(mean_advantages: Sequence[float], grades: Sequence[float]) -> Informativeness:
    """The responses' mean raw advantage among right answers, less that among wrong ones. Right is a grade over 0.5."""
    pairs = list(zip(mean_advantages, grades, strict=True))
    right, wrong = ([mean for mean, grade in pairs if is_right(grade) == side] for side in (True, False))
    fewest = min(len(right), len(wrong))
    value = fmean(right) - fmean(wrong) if fewest else None
    error = math.sqrt(variance(right) / len(right) + variance(wrong) / len(wrong)) if fewest > 1 else None
    return Informativeness(value, error, len(right), len(wrong))


def within_prompts(
    mean_advantages: Sequence[float], grades: Sequence[float], prompts: Sequence[Hashable]
) -> Estimate | None:
    """The same for each prompt with both kinds of answer, averaged. Pooled, it also reflects which prompts are easy."""
    places: dict[Hashable, list[int]] = {}
    for place, prompt in enumerate(prompts):
        places.setdefault(prompt, []).append(place)
    each = (informativeness([mean_advantages[i] for i in own], [grades[i] for i in own]) for own in places.values())
    values = [measured.value for measured in each if measured.value is not None]
    return Estimate.of(values) if values else None
