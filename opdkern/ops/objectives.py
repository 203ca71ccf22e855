"""Per-token objectives, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from opdkern.ops import checks

ESTIMATORS = ("k1", "k2", "k3", "abs")
# A plus keeps the estimator's value and takes k2's gradient, which is unbiased for the KL.
PENALTY_ESTIMATORS = (*ESTIMATORS, "k1+", "k3+")

# The bounds that verl puts on a log-ratio before exponentiating it, and on k3.
MAX_LOG_RATIO = 20.0
_MAX_K3 = 10.0


def kl_estimate(logprobs: Tensor, other_logprobs: Tensor, estimator: str) -> Tensor:
    """An estimate of KL(policy || other) from tokens that the policy sampled."""
    gap = logprobs - other_logprobs
    if estimator.endswith("+"):
        square = gap * gap / 2
        return kl_estimate(logprobs, other_logprobs, estimator[:-1]).detach() + (square - square.detach())
    if estimator == "k3":
        bounded = (-gap).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        return (bounded.expm1() - bounded).clamp(max=_MAX_K3)
    return gap if estimator == "k1" else gap.abs() if estimator == "abs" else gap * gap / 2


class Clipping(NamedTuple):
    """PPO's ratio stays within [1 - low, 1 + high], and under `dual` where the advantage is negative."""

    low: float
    high: float
    dual: float | None

    @classmethod
    def checked(cls, clip: float | tuple[float, float], dual_clip: float | None) -> "Clipping":
        sides = tuple(clip) if isinstance(clip, tuple | list) else (clip, clip)
        if len(sides) != 2:
            raise ValueError(f"clip must be a number or a (low, high) pair; got {clip!r}")
        dual = None if dual_clip is None else checks.number("dual_clip", dual_clip, 1, above=True)
        return cls(checks.number("clip", sides[0], 0), checks.number("clip", sides[1], 0), dual)


def ppo(
    logprobs: Tensor, old_logprobs: Tensor | None, advantages: Tensor, clipping: Clipping
) -> tuple[Tensor, dict[str, Tensor]]:
    """Per-token losses, and the per-token values whose means are the statistics."""
    log_ratio = logprobs - (logprobs.detach() if old_logprobs is None else old_logprobs)
    log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    ratio = log_ratio.exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clipping.low, 1 + clipping.high)
    is_clipped = clipped > plain
    losses = torch.where(is_clipped, clipped, plain)
    is_capped = torch.zeros_like(is_clipped)
    if clipping.dual is not None:
        is_capped = (advantages < 0) & (ratio > clipping.dual)
        losses = torch.where(is_capped, -advantages * clipping.dual, losses)
    return losses, {"clip_fraction": is_clipped, "dual_clip_fraction": is_capped, "approx_kl": -log_ratio}
