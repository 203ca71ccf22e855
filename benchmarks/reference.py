"""Each loss and its gradients in fp64, from the very operands that the contenders get, and errors against them."""

import torch
from torch import Tensor

from benchmarks import losses
from benchmarks.losses import Outcome
from benchmarks.states import CHUNK_ROWS, Batch, row_chunks


def reference(loss: str, batch: Batch) -> Outcome:
    """The gradient of the logits, which would fill a disk, is kept for the first chunk of tokens only."""
    if loss == "opd_advantages":
        return Outcome(losses.opd_advantages(_in_fp64(batch)), ())
    count, scale = len(batch.tokens), losses.loss_scale(batch.hidden.dtype)
    on_logits = loss == "logits_kl"
    batch = batch.with_logits() if on_logits else _in_fp64(batch)
    value = torch.zeros((), dtype=torch.float64, device=batch.hidden.device)
    trained = (batch.logits[:CHUNK_ROWS],) if on_logits else (batch.hidden, batch.weight)
    gradients = tuple(torch.zeros_like(tensor, dtype=torch.float64) for tensor in trained)
    for rows in row_chunks(count):
        chunk = batch.rows(rows)
        logits = [each.double() for each in losses.project(loss, chunk)]
        logits[0].requires_grad_()
        share = losses.token_losses(loss, chunk, *logits).sum() / count
        value += share.detach()
        (logits_gradient,) = torch.autograd.grad(share * scale, logits[0])
        if not on_logits:
            gradients[0][rows] = logits_gradient @ chunk.weight
            gradients[1].addmm_(logits_gradient.T, chunk.hidden)
        elif rows.start == 0:
            gradients[0].copy_(logits_gradient)
    return Outcome((value,), gradients)


def errors(outcome: Outcome, expected: Outcome) -> tuple[float, list[float]]:
    """The worst relative error among the values, and that of each gradient."""
    of_values = [_relative_error(*pair) for pair in zip(outcome.values, expected.values, strict=True)]
    of_gradients = [
        _relative_error(found[: len(wanted)], wanted)
        for found, wanted in zip(outcome.gradients, expected.gradients, strict=True)
    ]
    return torch.tensor(of_values).max().item(), of_gradients  # Unlike Python's max, torch's keeps a NaN.


def _relative_error(found: Tensor, wanted: Tensor) -> float:
    wanted = wanted.to(found.device).double()
    return ((found - wanted).norm() / wanted.norm().clamp(min=torch.finfo(torch.float64).tiny)).item()


def _in_fp64(batch: Batch) -> Batch:
    return Batch(*(tensor.double() if tensor.is_floating_point() else tensor for tensor in batch))
