"""Fused losses for on-policy distillation."""

from opdkern import nn
from opdkern.ops.advantages import group_advantages, opd_advantages, rollout_weights
from opdkern.ops.divergence import divergence, linear_divergence
from opdkern.ops.head import Head
from opdkern.ops.policy import linear_opd_loss, linear_policy_loss
from opdkern.ops.tokens import linear_logprobs, linear_token_loss

__version__ = "0.1.0"

__all__ = [
    "Head",
    "divergence",
    "group_advantages",
    "linear_divergence",
    "linear_logprobs",
    "linear_opd_loss",
    "linear_policy_loss",
    "linear_token_loss",
    "nn",
    "opd_advantages",
    "rollout_weights",
]
