"""The work that needs a process to itself: making the operands, the reference, and measuring one contender."""

import contextlib
import multiprocessing
import os
import statistics
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import memory
from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.losses import Outcome, forward_backward, operands
from benchmarks.reference import errors, reference
from benchmarks.states import Batch, make_batch

MAX_CALLS = 1000
MAX_SETTLING_CALLS = 6


@dataclass(frozen=True)
class Setup:
    states: str
    tokens: int
    dtype: torch.dtype
    device: torch.device
    seconds: float
    with_reference: bool
    folder: Path  # Passes the batch and the reference between processes.


@dataclass
class Row:
    loss: str
    tokens: int
    contender: str
    max_workspace: int | None = None
    seconds: float | None = None
    samples: dict[str, list[float]] = field(default_factory=dict)  # The time of each call, by allocator setting.
    extra_bytes: int | None = None
    value_error: float | None = None
    gradient_errors: list[float] = field(default_factory=list)
    failure: str | None = None


def in_own_process[T](work: Callable[[], T]) -> T:
    """Forks from a server that has only imported torch, which saves seconds on each start."""
    for name in ("MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_"):
        os.environ.pop(name, None)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Asking the CUDA runtime instead would break it in forks.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work).result()


def save_batch(setup: Setup) -> None:
    memory.keep_freed_memory()
    torch.save(tuple(make_batch(setup.states, setup.tokens, setup.dtype, setup.device)), setup.folder / "batch.pt")


def save_reference(setup: Setup, loss: str) -> None:
    memory.keep_freed_memory()
    values, gradients = reference(loss, _load_batch(setup))
    torch.save((values, tuple(each.float() for each in gradients)), setup.folder / "reference.pt")


def measure(setup: Setup, row: Row) -> Row:
    """Reads what `save_batch` and `save_reference` wrote. Whatever goes wrong ends up in the row."""
    try:
        return in_own_process(partial(_measure_or_explain, setup, row))
    except BrokenProcessPool:
        return replace(row, failure="its process died (a crash, or killed for memory)")


def _measure_or_explain(setup: Setup, row: Row) -> Row:
    try:
        _fill(row, setup)
    except ModuleNotFoundError as error:
        row.failure = f"not installed: {error.name}"
    except Exception as error:
        out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
        row.failure = "out of memory" if out_of_memory else f"failed: {type(error).__name__}: {error}"
        if not out_of_memory:
            traceback.print_exc()
    return row


def _fill(row: Row, setup: Setup) -> None:
    options = {"max_workspace": row.max_workspace} if row.contender in OURS else {}
    step = partial(forward_backward, CONTENDERS[row.contender].build(row.loss, **options), row.loss)
    batch = _load_batch(setup)
    miniature, call = operands(row.loss, batch.miniature()), partial(step, operands(row.loss, batch))

    # The meter starts after one-off costs (imports, the compiler, library handles) but before the first call at
    # full size, so that whatever a contender caches in that call counts against it.
    meter: memory.CudaMeter | memory.ResidentMeter | None = None
    if setup.device.type == "cuda":
        forward_backward(CONTENDERS["eager"].build(row.loss), row.loss, miniature)
        meter = memory.CudaMeter()
    elif memory.HAS_GLIBC:
        memory.limit_to_available_memory()
        step(miniature)
        torch.compiler.reset()  # Otherwise a second shape gets slower, shape-generic code.
        meter = memory.ResidentMeter()
    call()
    if meter:
        meter.restart()
    first, outcome = timed(call, setup.device)
    if outcome.values and meter:
        row.extra_bytes = max(0, meter.peak() - sum(each.nbytes for each in outcome.gradients))
    if outcome.values and setup.with_reference:
        expected = Outcome(*torch.load(setup.folder / "reference.pt", map_location="cpu", mmap=True))
        row.value_error, row.gradient_errors = errors(outcome, expected)
    del outcome

    row.samples["default"] = _time_calls(call, setup, [first])
    if isinstance(meter, memory.ResidentMeter):
        with contextlib.suppress(MemoryError, RuntimeError):  # A heap that never shrinks may not fit.
            row.samples["keep_freed"] = _time_calls(call, setup, [settle_heap(call, setup.device, meter)])
    row.seconds = min(statistics.median(samples) for samples in row.samples.values())


def _load_batch(setup: Setup) -> Batch:
    tensors = torch.load(setup.folder / "batch.pt", map_location="cpu", mmap=True)
    return Batch(*(tensor.to(setup.device, copy=True) for tensor in tensors))


def timed[T](call: Callable[[], T], device: torch.device) -> tuple[float, T]:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    outcome = call()
    synchronize()
    return time.perf_counter() - start, outcome


def settle_heap(call: Callable[[], object], device: torch.device, meter: memory.ResidentMeter) -> float:
    """Keeps freed memory, and calls until the heap stops growing and faulting pages. Returns the last call's time."""
    meter.restart()
    memory.keep_freed_memory()
    for _ in range(MAX_SETTLING_CALLS):
        before = meter.peak()
        seconds = timed(call, device)[0]
        if meter.peak() <= 1.02 * before:
            break
    return seconds


def _time_calls(call: Callable[[], Outcome], setup: Setup, samples: list[float]) -> list[float]:
    while sum(samples) < setup.seconds and len(samples) < MAX_CALLS:
        samples.append(timed(call, setup.device)[0])
    return samples
