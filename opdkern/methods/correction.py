"""Account for a sampler whose probabilities are not quite the trained model's."""

import torch
from torch import Tensor

import opdkern
from opdkern import Head
from opdkern.methods.base import Stats
from opdkern.rollout import Batch

_DEFAULT_CAP = 2.0


@torch.no_grad()
def importance_weights(
    batch: Batch, hidden: Tensor, head: Head, temperature: float, sampling_temperature: float
) -> Tensor | None:
    """Each token's probability before this batch's updates over its sampler's, capped. None if the two are one."""
    notes = batch.rollouts[0].notes
    if "max_importance" not in notes and sampling_temperature == temperature:
        return None
    if "old_logprobs" in notes:
        logprobs = batch.note("old_logprobs")
    else:
        logprobs = opdkern.linear_logprobs(hidden, head, batch.tokens, temperature=temperature)
    cap = float(notes["max_importance"][0]) if "max_importance" in notes else _DEFAULT_CAP
    return opdkern.rollout_weights(logprobs, batch.note("sampler_logprobs"), upper=cap)


def sampler_gap(
    batch: Batch, hidden: Tensor, head: Head, logprobs: Tensor, temperature: float, sampling_temperature: float | None
) -> Stats:
    """How far the sampler's log-probs are from ours at its temperature. `logprobs` are ours at `temperature`."""
    if sampling_temperature is None or "sampler_logprobs" not in batch.rollouts[0].notes:
        return {}
    if sampling_temperature != temperature:
        if "max_importance" not in batch.rollouts[0].notes:
            return {}  # the trained model itself sampled, so the gap is not worth another projection
        with torch.no_grad():
            logprobs = opdkern.linear_logprobs(hidden, head, batch.tokens, temperature=sampling_temperature)
    return {"sampler_gap": (logprobs - batch.note("sampler_logprobs")).abs()}
