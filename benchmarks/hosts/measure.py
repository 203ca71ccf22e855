"""Times one host's steps and takes its peak memory. Each call needs a process to itself."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from benchmarks import memory
from benchmarks.hosts import trainers, updates
from benchmarks.hosts.job import Job

HOSTS: dict[str, Callable[..., None]] = {
    "trl-distillation": trainers.distillation,
    "trl-grpo": trainers.grpo,
    "liger-jsd": partial(updates.liger_jsd, hard=0.0),
    "liger-jsd-hard": partial(updates.liger_jsd, hard=0.5),
    "liger-grpo": updates.liger_grpo,
    "verl-grpo": updates.verl_grpo,
}
# A warm-up, which makes the optimiser's state; a step for memory; and a warm-up after the allocator has changed.
EXTRA_STEPS = 3


@dataclass
class Result:
    step_seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    missing: str | None = None

    @property
    def default_seconds(self) -> float:
        return self.step_seconds[1]

    @property
    def seconds(self) -> float:
        """At the better allocator setting."""
        return min(self.default_seconds, statistics.median(self.step_seconds[EXTRA_STEPS:]))


def measure(train: Callable[..., None], job: Job, await_turn: Callable[[], object] = lambda: None) -> Result:
    """`train` takes the job, and a `tick=`. `await_turn` is called between steps, off the clock."""
    result, started = Result(), None
    meter: memory.CudaMeter | memory.ResidentMeter | None = None
    if job.device == "cuda" or memory.HAS_GLIBC:
        meter = memory.CudaMeter() if job.device == "cuda" else memory.ResidentMeter()

    def tick() -> None:
        nonlocal started
        torch.get_device_module(job.device).synchronize()
        if started is not None:
            result.step_seconds.append(time.perf_counter() - started)
        if meter and len(result.step_seconds) == 1:
            meter.restart()
        if meter and len(result.step_seconds) == 2:
            result.peak_bytes = meter.peak()
            memory.keep_freed_memory()
        await_turn()
        started = time.perf_counter()

    try:
        with contextlib.redirect_stdout(sys.stderr):
            train(job, tick=tick)
    except ModuleNotFoundError as error:
        result.missing = error.name
    return result
