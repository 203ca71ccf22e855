"""Checks on what tensors hold. On a GPU they are read only once the call's work is queued, so it never idles."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opdkern.ops.engine.problem import Operands

# Log-probs that were rounded to bf16 stay below this; logits and probabilities do not.
_MAX_TOTAL_PROBABILITY = 1.05


@contextlib.contextmanager
def _checking(summary: Tensor, check: Callable[[Any], None]) -> Iterator[None]:
    if not summary.is_cuda:
        check(summary.tolist())
        yield
        return
    copy = summary.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(summary.device).record_event()
    yield
    copied.synchronize()
    check(copy.tolist())


def _range_check(name: str, ids: Tensor, vocab: int) -> contextlib.AbstractContextManager[None]:
    def check(extremes: list[int]) -> None:
        for value in extremes:
            if not 0 <= value < vocab:
                raise ValueError(f"{name} must be in [0, {vocab}); got {value}. Leave padding out with mask=")

    return _checking(torch.stack(ids.aminmax()), check)


def _check_distinct(repeated: int) -> None:
    if repeated >= 0:
        raise ValueError(f"teacher_ids must be distinct for each token; got {repeated} twice")


def _check_total(total: float) -> None:
    if not total <= _MAX_TOTAL_PROBABILITY:
        raise ValueError(f"teacher_logprobs must be log-probs, whose probabilities add up to at most 1; got {total:g}")


@contextlib.contextmanager
def checked_values(operands: Operands, vocab: int) -> Iterator[Operands]:
    """Yields flat tokens and teacher's top k that are safe to gather, and raises if an unmasked one is wrong."""
    rows, tokens, ids, logprobs = operands.rows, operands.tokens, operands.teacher_ids, operands.teacher_logprobs
    masked = None if operands.mask is None else operands.mask.reshape(rows, 1) == 0

    def live(values: Tensor, filler: int) -> Tensor:
        return values if masked is None else values.masked_fill(masked, filler)

    with contextlib.ExitStack() as checks:
        if tokens is not None and rows:
            tokens = live(tokens.reshape(rows, 1).long(), 0)[:, 0]
            checks.enter_context(_range_check("tokens", tokens, vocab))
            tokens = tokens.clamp(0, vocab - 1)
        if ids is not None and logprobs is not None and rows:
            ids, logprobs = ids.reshape(rows, -1).long(), logprobs.reshape(rows, -1)
            checks.enter_context(_range_check("teacher_ids", live(ids, 0), vocab))
            steps = ids.sort().values
            repeats = steps.masked_fill(steps.diff(prepend=steps[:, :1] - 1) != 0, -1)
            checks.enter_context(_checking(live(repeats, -1).max(), _check_distinct))
            checks.enter_context(_checking(live(logprobs.exp().sum(1, keepdim=True), 0).max(), _check_total))
            del steps, repeats
            ids = ids.clamp(0, vocab - 1)
        yield operands._replace(tokens=tokens, teacher_ids=ids, teacher_logprobs=logprobs)
