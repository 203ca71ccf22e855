"""Account for a sampler whose probabilities are not quite the trained model's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import opdkern
from opdkern import Head
from opdkern.methods.base import Stats
from opdkern.ops.advantages import DEFAULT_MAX_IMPORTANCE
from opdkern.rollout import Batch


def importance_options(batch: Batch, other_temperature: bool = False) -> dict[str, Any]:
    """Those of a sampled-token loss. There are none for tokens drawn from the very distribution being trained."""
    notes = batch.rollouts[0].notes
    options = {"max_importance": float(notes["max_importance"][0])} if "max_importance" in notes else {}
    return {"sampler_logprobs": batch.note("sampler_logprobs"), **options} if options or other_temperature else {}


def importance_stats(logprobs: Tensor, options: Mapping[str, Any]) -> Stats:
    """The weights that these options gave, for our `logprobs` before any update."""
    if not options:
        return {}
    upper = options.get("max_importance", DEFAULT_MAX_IMPORTANCE)
    return {"importance_weights": opdkern.rollout_weights(logprobs, options["sampler_logprobs"], upper=upper)}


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
