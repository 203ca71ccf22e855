"""Policy-gradient losses: PPO and GRPO, and regulated on-policy distillation."""

# torch.compile cannot evaluate the annotations of nested functions.
from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from opdkern.kernels.portable import regulate
from opdkern.ops import checks
from opdkern.ops.advantages import DEFAULT_BOUNDS, DEFAULT_MAX_IMPORTANCE, Regulation, checked_bounds, rollout_weights
from opdkern.ops.engine.problem import Operands, Spec
from opdkern.ops.engine.rows import Index
from opdkern.ops.head import Head
from opdkern.ops.inputs import token_problem
from opdkern.ops.objectives import ESTIMATORS, PENALTY_ESTIMATORS, Clipping, kl_estimate, ppo
from opdkern.ops.reduction import Reducer, Reduction, Stats, named_outputs
from opdkern.ops.tokens import EVERY_TOKEN, token_loss

# Log-probs, entropies and the same tokens' constants, by name -> losses and statistics, all per token.
_Formula = Callable[[Tensor, Tensor, dict[str, Tensor]], tuple[Tensor, Stats]]


def linear_policy_loss(
    hidden: Tensor,
    head: Head | Tensor,
    tokens: Tensor,
    *,
    advantages: Tensor,
    old_logprobs: Tensor | None = None,
    clip: float | tuple[float, float] = 0.2,
    dual_clip: float | None = 3.0,
    importance_weights: Tensor | None = None,
    sampler_logprobs: Tensor | None = None,
    max_importance: float = DEFAULT_MAX_IMPORTANCE,
    ref_logprobs: Tensor | None = None,
    kl_coef: float = 0.0,
    kl_estimator: str = "k3",
    entropy_coef: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: Reduction = "token_mean",
    normalizer: float | Tensor | None = None,
    max_workspace: int | None = None,
    return_stats: bool = False,
) -> Any:
    """`importance_weights * ppo + kl_coef * KL(policy || reference) - entropy_coef * entropy`, reduced.

    `advantages` has one entry for each token or for each sequence. Without `old_logprobs` the update is on-policy and
    the ratio is 1. `clip` is PPO's epsilon or a (low, high) pair; `dual_clip` caps it under a negative advantage.
    `sampler_logprobs` multiplies the importance weights by each token's `rollout_weights`, up to `max_importance`.
    All the tensors after `tokens` but `weights` are constants.

    Returns the loss, and with `return_stats` also a dict of per-token "logprobs" and "entropy", and of the means
    "clip_fraction", "dual_clip_fraction", "approx_kl" and, given `ref_logprobs`, "ref_kl".
    """
    operands, spec = token_problem(hidden, head, tokens, temperature, mask, max_workspace)
    reducer = Reducer(operands, spec, weights, reduction, normalizer)
    clipping = Clipping.checked(clip, dual_clip)
    _check_importance(sampler_logprobs, max_importance)
    checks.choice("kl_estimator", kl_estimator, PENALTY_ESTIMATORS)
    checks.number("kl_coef", kl_coef)
    checks.number("entropy_coef", entropy_coef)
    if ref_logprobs is None:
        checks.unused("kl_coef", kl_coef, 0.0, "ref_logprobs")
        checks.unused("kl_estimator", kl_estimator, "k3", "ref_logprobs")
    checks.tensor("advantages", advantages, hidden.device)
    if tokens.dim() > 1 and advantages.shape in (tokens.shape[:-1], (*tokens.shape[:-1], 1)):
        advantages = advantages.reshape(*tokens.shape[:-1], 1).expand(tokens.shape)

    def formula(logprobs: Tensor, entropy: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, Stats]:
        losses, stats = ppo(logprobs, given.get("old_logprobs"), given["advantages"], clipping)
        losses = _weighted(losses, logprobs, given, max_importance)
        if "ref_logprobs" in given:
            stats["ref_kl"] = kl_estimate(logprobs, given["ref_logprobs"], kl_estimator)
        if kl_coef:
            losses = losses + kl_coef * stats["ref_kl"]
        return losses - entropy_coef * entropy if entropy_coef else losses, stats

    constants = {
        "advantages": advantages,
        "old_logprobs": old_logprobs,
        "importance_weights": importance_weights,
        "sampler_logprobs": sampler_logprobs,
        "ref_logprobs": ref_logprobs,
    }
    return _run(operands, spec, reducer, formula, constants, return_stats)


def linear_opd_loss(
    hidden: Tensor,
    head: Head | Tensor,
    tokens: Tensor,
    *,
    teacher_logprobs: Tensor,
    regulation: Regulation = None,
    bounds: tuple[float, float] = DEFAULT_BOUNDS,
    estimator: str = "k1",
    policy_gradient: bool = True,
    old_logprobs: Tensor | None = None,
    clip: float | tuple[float, float] = 0.2,
    dual_clip: float | None = 3.0,
    importance_weights: Tensor | None = None,
    sampler_logprobs: Tensor | None = None,
    max_importance: float = DEFAULT_MAX_IMPORTANCE,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: Reduction = "token_mean",
    normalizer: float | Tensor | None = None,
    max_workspace: int | None = None,
    return_stats: bool = False,
) -> Any:
    """On-policy distillation from the teacher's log-probs of the sampled tokens.

    The advantage is minus the `estimator` of the reverse KL (for "k1", teacher_logprobs - logprobs), clipped to
    `bounds` or log-scaled as `regulation` says, and goes into `linear_policy_loss`'s PPO term as a constant.
    `policy_gradient=False` differentiates the regulated estimate itself instead. `temperature` is the student's.

    Returns the loss, and with `return_stats` also a dict of per-token "logprobs", "entropy" and "advantages", and of
    the means "advantage_clip_fraction" and, for a policy gradient, those of `linear_policy_loss`.
    """
    operands, spec = token_problem(hidden, head, tokens, temperature, mask, max_workspace)
    reducer = Reducer(operands, spec, weights, reduction, normalizer)
    clipping = Clipping.checked(clip, dual_clip)
    _check_importance(sampler_logprobs, max_importance)
    low, high = checked_bounds(regulation, bounds)
    checks.choice("estimator", estimator, ESTIMATORS)
    checks.tensor("teacher_logprobs", teacher_logprobs)
    if not policy_gradient:
        if estimator == "k1":
            raise ValueError('estimator="k1" needs policy_gradient=True: its own gradient ignores the teacher')
        checks.unused("old_logprobs", old_logprobs, None, "policy_gradient=True")
        checks.unused("clip", clip, 0.2, "policy_gradient=True")
        checks.unused("dual_clip", dual_clip, 3.0, "policy_gradient=True")

    def formula(logprobs: Tensor, _: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, Stats]:
        raw = -kl_estimate(logprobs.detach() if policy_gradient else logprobs, given["teacher_logprobs"], estimator)
        advantages = regulate(raw, regulation, low, high)
        stats = {"advantages": advantages, "advantage_clip_fraction": (raw != advantages) & (regulation == "clip")}
        if not policy_gradient:
            return _weighted(-advantages, logprobs, given, max_importance), stats
        losses, ppo_stats = ppo(logprobs, given.get("old_logprobs"), advantages, clipping)
        return _weighted(losses, logprobs, given, max_importance), stats | ppo_stats

    constants = {
        "teacher_logprobs": teacher_logprobs,
        "old_logprobs": old_logprobs,
        "importance_weights": importance_weights,
        "sampler_logprobs": sampler_logprobs,
    }
    return _run(operands, spec, reducer, formula, constants, return_stats)


def _check_importance(sampler_logprobs: Tensor | None, max_importance: float) -> None:
    checks.number("max_importance", max_importance, 0, above=True)
    if sampler_logprobs is None:
        checks.unused("max_importance", max_importance, DEFAULT_MAX_IMPORTANCE, "sampler_logprobs")


def _weighted(losses: Tensor, logprobs: Tensor, given: dict[str, Tensor], max_importance: float) -> Tensor:
    if "sampler_logprobs" in given:
        old_logprobs = given.get("old_logprobs", logprobs)
        losses = losses * rollout_weights(old_logprobs, given["sampler_logprobs"], upper=max_importance)
    return losses * given["importance_weights"] if "importance_weights" in given else losses


def _run(
    operands: Operands,
    spec: Spec,
    reducer: Reducer,
    formula: _Formula,
    constants: dict[str, Tensor | None],
    return_stats: bool,
) -> Any:
    given = {}
    for name, values in constants.items():
        if values is not None:
            checks.per_token(name, values, reducer.shape, operands.hidden.device)
            # Selected before any arithmetic, since zero times a masked infinity is NaN.
            given[name] = reducer.select(values.detach().to(reducer.dtype)).reshape(-1)

    def objective(logprobs: Tensor, entropy: Tensor, index: Index) -> Tensor:
        part = given if index is EVERY_TOKEN else {name: values[index] for name, values in given.items()}
        return formula(logprobs, entropy, part)[0]

    loss, outputs = token_loss(operands, spec, reducer, objective, pointwise=True)
    if not return_stats:
        return loss
    stats = named_outputs(outputs, spec, reducer.shape)
    for name, values in formula(outputs[:, 0], outputs[:, 1], given)[1].items():
        values = values.reshape(reducer.shape)
        stats[name] = reducer.select(values) if name == "advantages" else reducer.mean(values)
    return loss, stats
