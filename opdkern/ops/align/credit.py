"""Moves a trajectory's advantage between its turns, by the teacher's evidence, without changing its total."""

import math
import random
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from opdkern.kernels import credit
from opdkern.kernels.credit import CreditInputs, CreditOutputs, CreditSettings
from opdkern.ops import checks
from opdkern.ops.align.layout import (
    MAX_TURNS_PER_TASK,
    Lengths,
    Trajectories,
    flat_fp32,
    offsets,
    require_finite,
    token_layout,
    vector,
)
from opdkern.ops.registration import register, schema_arguments

Allocation = Literal["span", "turn", "token", "random"]
_ALLOCATIONS = get_args(Allocation)
# What a turn's entry of the "cuts" statistic means.
CUT_KINDS = ("none", "semantic", "guided", "forced")

_INPUTS = len(CreditInputs._fields)
register(
    "span_credit",
    f"({', '.join(schema_arguments(CreditInputs) + schema_arguments(CreditSettings))})"
    f" -> ({', '.join(['Tensor'] * len(CreditOutputs._fields))})",
    lambda *args: tuple(credit.span_credit(CreditInputs(*args[:_INPUTS]), CreditSettings(*args[_INPUTS:]))),
    lambda *args: tuple(CreditOutputs.empty(CreditInputs(*args[:_INPUTS]))),
)


def _run(inputs: CreditInputs, settings: CreditSettings) -> CreditOutputs:
    return CreditOutputs(*torch.ops.opdkern.span_credit.default(*inputs, *settings))


def span_credit(
    gaps: Tensor,
    token_counts: Tensor,
    lengths: Lengths,
    *,
    advantages: Tensor,
    distance: Tensor | None = None,
    residual: Tensor | None = None,
    allocation: Allocation = "span",
    quantile: float = 0.8,
    theta_min: float = 0.01,
    theta_max: float = 0.1,
    min_span: int = 2,
    max_span: int = 8,
    tau_credit: float = 0.5,
    density_min: float = 0.0,
    density_max: float = 4.0,
    eta: float = 0.5,
    return_stats: bool = False,
) -> Any:
    """Token advantages, `advantage * turn weight + residual`, in fp32, in the shape of `gaps` and zero on padding.

    `gaps` and `token_counts` are laid out as in `rectify_gaps`, and `lengths` and `distance` are `match_turns`'s.
    `advantages` has an entry for each trajectory and `residual` one for each turn. Each trajectory's turn weights
    average 1 over its tokens. The ablations: "turn" makes no spans, "random" cuts in a shuffled order, and "token"
    allocates to single tokens, without `eta`.

    With `return_stats`, also returns a dict of per-turn "evidence" and "turn_weight". All but "token" add "span_share"
    (that of the turn's span), "turn_share", "raw_density", "density" and "cuts" (an index into `CUT_KINDS`, not zero
    where the turn starts a new span), and "span" adds the scalar threshold "theta".
    """
    checks.choice("allocation", allocation, _ALLOCATIONS)
    trajectories = Trajectories.checked(lengths)
    turns = trajectories.total_turns
    first_token, tokens = token_layout("gaps", gaps, token_counts, turns)
    device = gaps.device
    checks.count("min_span", min_span, optional=False)
    checks.count("max_span", max_span, optional=False)
    if max_span < 2 * min_span - 1:
        raise ValueError(f"max_span must be at least 2 * min_span - 1 = {2 * min_span - 1}; got {max_span}")
    checks.number("quantile", quantile, 0, 1)
    checks.number("theta_max", theta_max, checks.number("theta_min", theta_min, 0, 1), 1)
    settings = CreditSettings(
        theta_min,
        min(min_span, MAX_TURNS_PER_TASK),
        min(max_span, 2 * MAX_TURNS_PER_TASK),
        checks.number("tau_credit", tau_credit, 0, above=True),
        checks.number("density_min", density_min, 0, 1),
        checks.number("density_max", density_max, 1),
        checks.number("eta", eta, 0, 1),
    )
    if allocation != "span":
        checks.unused("quantile", quantile, 0.8, 'allocation="span"')
        checks.unused("theta_max", theta_max, 0.1, 'allocation="span"')

    priority = threshold = None
    if allocation in ("span", "random"):
        if distance is None:
            raise ValueError(f"allocation={allocation!r} needs distance, from match_turns; got None")
        distance = flat_fp32(vector("distance", distance, turns, "turn", device))
        if allocation == "span":
            priority = distance
            threshold = distance.nanquantile(quantile).clamp(theta_min, theta_max).nan_to_num(math.inf)
        else:
            priority, threshold = _shuffled(trajectories, min_span).to(device), distance.new_full((), -math.inf)
    else:
        distance = None
        spans = 'allocation="span" or "random"'
        checks.unused("theta_min", theta_min, 0.01, spans)
        checks.unused("min_span", min_span, 2, spans)
        checks.unused("max_span", max_span, 8, spans)

    inputs = CreditInputs(
        offsets(trajectories.turns).to(device),
        first_token,
        tokens,
        flat_fp32(gaps),
        flat_fp32(vector("advantages", advantages, len(trajectories.turns), "trajectory", device)),
        flat_fp32(
            torch.zeros_like(tokens) if residual is None else vector("residual", residual, turns, "turn", device)
        ),
        priority,
        threshold,
        distance,
    )
    require_finite("advantages", inputs.advantages, "trajectory")
    if allocation == "token":
        checks.unused("eta", eta, 0.5, 'an allocation other than "token"')
        token_advantages, stats = _by_token(inputs, settings)
    else:
        stats = _run(inputs, settings)._asdict()
        token_advantages = stats.pop("token_advantages")
    require_finite("gaps", stats["evidence"], "turn")
    if allocation == "span" and threshold is not None:
        stats["theta"] = threshold
    token_advantages = token_advantages.view(gaps.shape)
    return (token_advantages, stats) if return_stats else token_advantages


def _shuffled(trajectories: Trajectories, min_span: int) -> Tensor:
    """Priorities that visit each trajectory's turns as the paper's ablation does, with Python's own generator."""
    priority = []
    for position, turns in enumerate(trajectories.turns.tolist()):
        order = list(range(min_span, turns - min_span + 1))
        random.Random(position).shuffle(order)
        ranks = {turn: -rank for rank, turn in enumerate(order)}
        priority += [ranks.get(turn, math.nan) for turn in range(turns)]
    return torch.tensor(priority, dtype=torch.float32)


def _by_token(inputs: CreditInputs, settings: CreditSettings) -> tuple[Tensor, dict[str, Tensor]]:
    """Runs the same kernel with every token as a turn. A turn's last token takes its padding."""
    turn = torch.repeat_interleave(inputs.tokens)
    before = offsets(inputs.tokens)
    starts = torch.arange(len(turn), device=turn.device) + (inputs.first_token - before)[turn]
    single_tokens = inputs._replace(
        first_turn=before[inputs.first_turn],
        first_token=torch.cat([starts, inputs.first_token[-1:]]),
        tokens=torch.ones_like(turn),
        residual=inputs.residual[turn],
    )
    outputs = _run(single_tokens, settings._replace(eta=1.0))
    return outputs.token_advantages, {
        name: torch.zeros_like(inputs.residual).index_add_(0, turn, getattr(outputs, name)) / inputs.tokens
        for name in ("evidence", "turn_weight")
    }
