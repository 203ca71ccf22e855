"""Training methods: what to learn from a step's rollouts."""

from opdkern.methods.base import Method, Stats
from opdkern.methods.opd import ExactOPD, SampledOPD

__all__ = ["ExactOPD", "Method", "SampledOPD", "Stats"]
