"""avg@k and pass@k from the grades of several responses to each problem."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

Grades = Sequence[Sequence[float]]  # for each problem, those of its responses that got one


class Estimate(NamedTuple):
    value: float
    standard_error: float | None  # None for a single problem

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        """From one value for each problem. Problems are independent, which responses to one problem are not."""
        return cls(fmean(values), stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None)

    def metrics(self, name: str) -> dict[str, float]:
        return {name: self.value} | ({} if self.standard_error is None else {f"{name}_se": self.standard_error})

    def show(self, form: str = ".1%") -> str:
        error = "" if self.standard_error is None else f" +/- {self.standard_error:{form.lstrip('+')}}"
        return f"{self.value:{form}}{error}"


def is_right(grade: float) -> bool:
    return grade > 0.5


def pass_at(k: int, grades: Sequence[float]) -> float:
    """The share of all sets of k of these responses that hold a right one: an unbiased estimate of pass@k."""
    return 1 - math.comb(len(grades) - sum(map(is_right, grades)), k) / math.comb(len(grades), k)


def average(grades: Grades) -> Estimate | None:
    means = [fmean(problem) for problem in grades if problem]
    return Estimate.of(means) if means else None


def pass_curve(grades: Grades) -> dict[int, Estimate]:
    """pass@k at the powers of two and at the number of responses, each over the problems with k grades."""
    most = max(map(len, grades), default=0)
    ks = sorted({most, *(2**power for power in range(most.bit_length()))} - {0})
    return {k: Estimate.of([pass_at(k, problem) for problem in grades if len(problem) >= k]) for k in ks}


def difference(grades: Grades, baseline: Grades) -> Estimate | None:
    """Of two models' averages. Pairing by problem takes the problems' difficulty out of the error."""
    gaps = [fmean(ours) - fmean(theirs) for ours, theirs in zip(grades, baseline, strict=True) if ours and theirs]
    return Estimate.of(gaps) if gaps else None
