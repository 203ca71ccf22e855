"""Races of the losses against their peers. See docs/benchmarks.md."""
