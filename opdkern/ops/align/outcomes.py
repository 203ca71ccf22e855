"""A trajectory's advantage from its reward, and what a turn gains or loses by keeping the action format."""

from typing import Literal

import torch
from torch import Tensor

from opdkern.ops import checks
from opdkern.ops.advantages import group_advantages, group_deviations
from opdkern.ops.align.layout import Lengths, Trajectories, offsets, require_finite, vector


def outcome_advantages(
    rewards: Tensor,
    lengths: Lengths,
    *,
    action_valid: Tensor | None = None,
    invalid_penalty: float = 0.1,
    invalid_residual: Literal["bounded", "released"] = "bounded",
    scope: Literal["trajectory", "turn"] = "trajectory",
    normalize_std: bool = True,
) -> tuple[Tensor, Tensor]:
    """`span_credit`'s `advantages` (one for each trajectory, like `rewards`) and `residual` (one for each turn).

    Rewards are standardised within each task, where `scope` counts them once a trajectory or once a turn.
    The "bounded" residual is the penalty for an invalid turn, centred within the task and divided by the rewards' std
    only where that exceeds 1, so it is never larger than `invalid_penalty`. The "released" one standardises the
    penalised rewards anew: if a task's rewards are all equal, one invalid turn among 400 gets about -20.
    """
    checks.choice("scope", scope, ("trajectory", "turn"))
    checks.choice("invalid_residual", invalid_residual, ("bounded", "released"))
    checks.number("invalid_penalty", invalid_penalty, 0)
    trajectories = Trajectories.checked(lengths)
    trajectories.require_siblings()
    checks.tensor("rewards", rewards)
    device = rewards.device
    rewards = vector("rewards", rewards, len(trajectories.turns), "trajectory", device).float()
    require_finite("rewards", rewards, "trajectory")
    task, trajectory = (
        torch.repeat_interleave(counts).to(device) for counts in (trajectories.rollouts, trajectories.turns)
    )
    turn_rewards, turn_task = rewards[trajectory], task[trajectory]
    by_turn = group_advantages(turn_rewards, turn_task, normalize_std=normalize_std)
    if scope == "turn":
        advantages = by_turn[offsets(trajectories.turns)[:-1].to(device)]
    else:
        advantages = group_advantages(rewards, task, normalize_std=normalize_std)

    if action_valid is None:
        checks.unused("invalid_penalty", invalid_penalty, 0.1, "action_valid")
        checks.unused("invalid_residual", invalid_residual, "bounded", "action_valid")
        return advantages, torch.zeros_like(by_turn)
    penalties = -invalid_penalty * ~vector("action_valid", action_valid, len(by_turn), "turn", device).bool()
    if invalid_residual == "released":
        return advantages, group_advantages(turn_rewards + penalties, turn_task, normalize_std=normalize_std) - by_turn
    residual = group_deviations(penalties, turn_task)[0]
    return advantages, residual / group_deviations(turn_rewards, turn_task)[1].clamp(
        min=1
    ) if normalize_std else residual
