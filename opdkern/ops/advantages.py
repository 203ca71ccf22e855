"""Per-token constants for the policy losses: regulated OPD advantages, group advantages and rollout weights."""

from typing import Any, Literal

import torch
from torch import Tensor

from opdkern import kernels
from opdkern.kernels.interface import REGULATIONS, advantage_buffers
from opdkern.ops import checks
from opdkern.ops.objectives import MAX_LOG_RATIO
from opdkern.ops.registration import needs_dispatch, register

Regulation = Literal["clip", "log_scale"] | None
# The paper gives no bounds. These are the ones in verl's recipe.
DEFAULT_BOUNDS = (-10.0, 10.0)
DEFAULT_MAX_IMPORTANCE = 2.0


def checked_bounds(regulation: Regulation, bounds: tuple[float, float]) -> tuple[float, float]:
    checks.choice("regulation", regulation, REGULATIONS)
    pair = tuple(bounds) if isinstance(bounds, tuple | list) else ()
    if len(pair) != 2 or not all(isinstance(bound, int | float) for bound in pair) or not pair[0] < 0 < pair[1]:
        raise ValueError(f"bounds must be a pair (low, high) with low < 0 < high; got {bounds!r}")
    if regulation != "clip":
        checks.unused("bounds", pair, DEFAULT_BOUNDS, 'regulation="clip"')
    return float(pair[0]), float(pair[1])


def _advantages(logprobs: Tensor, teacher_logprobs: Tensor, mask: Tensor | None, *options: Any) -> list[Tensor]:
    inputs = logprobs.contiguous(), teacher_logprobs.contiguous(), None if mask is None else mask.contiguous()
    return kernels.select(logprobs.device, logprobs.dtype).advantages(*inputs, *options)


register(
    "advantages",
    "(Tensor logprobs, Tensor teacher_logprobs, Tensor? mask, str? regulation, float low, float high,"
    " bool with_stats) -> Tensor[]",
    _advantages,
    lambda logprobs, *rest: advantage_buffers(logprobs)[: 4 if rest[-1] else 1],
)
_fused_advantages = torch.ops.opdkern.advantages.default


def _constant_pair(names: tuple[str, str], first: Tensor, second: Tensor, mask: Tensor | None) -> list[Tensor]:
    """Two checked per-token tensors, detached, in fp32 or wider."""
    checks.floats(names[0], first)
    checks.floats(names[1], second)
    checks.per_token(names[1], second, first.shape, first.device)
    if mask is not None:
        checks.per_token("mask", mask, first.shape, first.device)
    dtype = torch.float64 if torch.float64 in (first.dtype, second.dtype) else torch.float32
    return [x.detach().to(dtype) if x.requires_grad or x.dtype != dtype else x for x in (first, second)]


def opd_advantages(
    logprobs: Tensor,
    teacher_logprobs: Tensor,
    *,
    regulation: Regulation = None,
    bounds: tuple[float, float] = DEFAULT_BOUNDS,
    mask: Tensor | None = None,
    return_stats: bool = False,
) -> Any:
    """`teacher_logprobs - logprobs`, clipped to `bounds` or log-scaled as `regulation` says, in one kernel.

    The result is a constant, and zero where `mask` is. With `return_stats` it comes with a dict: "response_mean" and
    "raw_response_mean" (before regulation) over the last dimension's scored tokens, and the scalar "clip_fraction".
    """
    low, high = checked_bounds(regulation, bounds)
    pair = _constant_pair(("logprobs", "teacher_logprobs"), logprobs, teacher_logprobs, mask)
    scored = None if mask is None else mask.bool()
    run = _fused_advantages if needs_dispatch(*pair, scored) else _advantages
    advantages, *stats = run(*pair, scored, regulation, low, high, return_stats)
    if not return_stats:
        return advantages
    return advantages, {"response_mean": stats[0], "raw_response_mean": stats[1], "clip_fraction": stats[2]}


def group_advantages(rewards: Tensor, groups: Tensor, *, normalize_std: bool = True) -> Tensor:
    """GRPO's advantage of each response: `(reward - its group's mean) / (its group's std + 1e-6)`.

    `groups` gives each response's group as an integer. A group of one has no baseline, and keeps its reward.
    """
    checks.tensor("rewards", rewards)
    checks.tensor("groups", groups, rewards.device)
    if rewards.dim() != 1 or groups.shape != rewards.shape:
        raise ValueError(
            f"rewards and groups must both be [responses]; got {tuple(rewards.shape)} and {tuple(groups.shape)}"
        )
    centred, std = group_deviations(rewards.detach().to(torch.promote_types(rewards.dtype, torch.float32)), groups)
    return centred / (std + 1e-6) if normalize_std else centred


def group_deviations(values: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each value less its group's mean, and its group's sample std. A group of one has mean 0 and std 1."""
    _, group, sizes = groups.unique(return_inverse=True, return_counts=True)

    def per_group(terms: Tensor, reduce: str) -> Tensor:
        return terms.new_zeros(len(sizes)).scatter_reduce_(0, group, terms, reduce, include_self=False)[group]

    # Measured from the group's largest, equal values give exactly zero, and not rounding error to divide by 1e-6.
    shifted = values - per_group(values, "amax")
    alone = sizes[group] == 1
    centred = torch.where(alone, values, shifted - per_group(shifted, "mean"))
    return centred, torch.where(alone, 1, (per_group(centred.square(), "sum") / (sizes[group] - 1)).sqrt())


def rollout_weights(
    old_logprobs: Tensor,
    sampler_logprobs: Tensor,
    *,
    level: Literal["token", "sequence"] = "token",
    upper: float = DEFAULT_MAX_IMPORTANCE,
    lower: float | None = None,
    normalize: bool = False,
    mask: Tensor | None = None,
) -> Tensor:
    """Importance weights that correct for a sampler whose probabilities differ from the trainer's.

    Each token gets its own ratio or its whole sequence's, cut off at `upper`. Given `lower`, ratios outside
    [lower, upper] become zero instead. `normalize` divides by the mean over tokens or over sequences.
    """
    checks.choice("level", level, ("token", "sequence"))
    checks.number("upper", upper, 0, above=True)
    old, sampler = _constant_pair(("old_logprobs", "sampler_logprobs"), old_logprobs, sampler_logprobs, mask)
    scored = counted = torch.ones_like(old, dtype=torch.bool) if mask is None else mask.bool()
    gaps = torch.where(scored, old - sampler, 0)
    if level == "sequence":
        gaps, counted = gaps.sum(-1, keepdim=True), scored.any(-1, keepdim=True)
    ratios = gaps.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp() * counted
    if lower is None:
        ratios = ratios.clamp(max=upper)
    else:
        ratios = ratios * ((ratios >= checks.number("lower", lower, 0, upper)) & (ratios <= upper))
    if normalize:
        mean = ratios.sum() / counted.sum()
        ratios = torch.where(mean > 0, ratios / mean, ratios)
    return ratios * scored
