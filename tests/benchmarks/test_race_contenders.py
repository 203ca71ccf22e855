"""Every contender computes the loss that it is raced on."""

import pytest
import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.losses import forward_backward, operands
from benchmarks.reference import errors, reference
from benchmarks.states import CHUNK_ROWS, make_batch

ENTRIES = [
    (name, loss)
    for name, contender in CONTENDERS.items()
    if name != "floor" and not contender.needs_gpu and "compiled" not in name
    for loss in contender.losses
]


@pytest.fixture(scope="module")
def batch():
    # More than one chunk of the reference, and several sequences.
    return make_batch("tiny", CHUNK_ROWS + 64, torch.float32, torch.device("cpu"))


@pytest.mark.parametrize(("name", "loss"), ENTRIES)
def test_contender_agrees_with_the_reference(batch, name, loss):
    if package := {"liger": "liger_kernel", "trl": "trl"}.get(name.split("-")[0]):
        pytest.importorskip(package, reason=f"{package} comes with the bench extra")
    with torch.compiler.set_stance("force_eager"):  # Liger would spend minutes compiling.
        outcome = forward_backward(CONTENDERS[name].build(loss), loss, operands(loss, batch))
    value_error, gradient_errors = errors(outcome, reference(loss, batch))
    assert all(error < 1e-4 for error in (value_error, *gradient_errors))


def test_the_policy_batch_has_ratios_on_both_sides_of_the_clip(batch):
    ratio = (batch.logprobs - batch.old_logprobs).exp()
    assert (ratio < 0.8).any()
    assert (ratio > 1.2).any()
