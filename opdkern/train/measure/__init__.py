"""Measure without training: `opdkern eval` and `opdkern probe`."""

from opdkern.train.measure.benchmarks import open_benchmark
from opdkern.train.measure.probe import Probe

__all__ = ["Probe", "open_benchmark"]
