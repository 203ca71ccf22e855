"""opdkern's own timings on pytest-benchmark, to compare one commit with another. The race compares it with its peers.

Run `python -m pytest benchmarks/suite.py`, and choose a part with `-k`.
"""

import functools
from collections.abc import Callable
from typing import Any

import pytest
import torch

import opdkern
from benchmarks import report, span_credit
from benchmarks.contenders import CONTENDERS
from benchmarks.losses import LOSSES, Forward, forward_backward, operands
from benchmarks.measure import timed
from benchmarks.race import DTYPES
from benchmarks.states import REAL, Batch, make_batch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# A workspace of less than three fp32 copies of the head makes a call recompute.
SCHEDULES = {"default": None, "recompute": 64 << 20}
HEADLINE = [("opdkern", "reverse_kl"), ("opdkern-approximate", "reverse_kl"), ("opdkern", "opd")]


@functools.lru_cache(maxsize=1)
def batch_of(states: str = "smollm2", tokens: int = 512, dtype: str = "bf16") -> Batch:
    return make_batch(states, tokens, DTYPES[dtype], DEVICE)


def time_call(benchmark: Any, call: Callable[[], object]) -> None:
    benchmark.extra_info.update(report.environment(DEVICE))
    call()  # compiles and warms up
    benchmark(timed, call, DEVICE)


def time_loss(benchmark: Any, forward: Forward, loss: str, batch: Batch) -> None:
    time_call(benchmark, functools.partial(forward_backward, forward, loss, operands(loss, batch)))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_loss(benchmark: Any, dtype: str, loss: str, schedule: str) -> None:
    time_loss(benchmark, CONTENDERS["opdkern"].build(loss, SCHEDULES[schedule]), loss, batch_of(dtype=dtype))


@pytest.mark.parametrize("form", ["function", "module", "compiled"])
@pytest.mark.parametrize("loss", LOSSES)
def test_call_overhead(benchmark: Any, loss: str, form: str) -> None:
    torch.compiler.reset()
    contender = CONTENDERS["opdkern-compiled" if form == "compiled" else "opdkern"]
    time_loss(benchmark, contender.build(loss, modules=form == "module"), loss, batch_of("tiny", 16))


@pytest.mark.parametrize(("contender", "loss"), HEADLINE)
@pytest.mark.parametrize("tokens", [16, 256, 4096, 65_536])
def test_tokens(benchmark: Any, tokens: int, contender: str, loss: str) -> None:
    time_loss(benchmark, CONTENDERS[contender].build(loss), loss, batch_of("real", tokens))


@pytest.mark.parametrize(("contender", "loss"), HEADLINE)
@pytest.mark.parametrize("states", [*REAL, "smollm2", "qwen3", "gemma3"])
def test_heads(benchmark: Any, states: str, contender: str, loss: str) -> None:
    time_loss(benchmark, CONTENDERS[contender].build(loss), loss, batch_of(states))


def test_teacher_top_k(benchmark: Any) -> None:
    logprobs, ids = batch_of().with_logits().teacher_logits.float().log_softmax(-1).topk(64)

    def forward(batch: Batch) -> torch.Tensor:
        return opdkern.linear_top_k_divergence(batch.hidden, batch.weight, ids, logprobs)

    time_loss(benchmark, forward, "reverse_kl", batch_of())


def test_span_credit(benchmark: Any) -> None:
    time_call(benchmark, span_credit.Problem(**span_credit.PAPER_SIZES, device=DEVICE).fused)
