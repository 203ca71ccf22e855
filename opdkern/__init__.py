"""Fused losses for on-policy distillation."""

from opdkern import nn
from opdkern.ops.advantages import group_advantages, opd_advantages, rollout_weights
from opdkern.ops.align.credit import span_credit
from opdkern.ops.align.matching import Matches, match_turns
from opdkern.ops.align.outcomes import outcome_advantages
from opdkern.ops.align.rectification import rectify_gaps
from opdkern.ops.divergence import divergence, linear_divergence
from opdkern.ops.head import Head
from opdkern.ops.policy import linear_opd_loss, linear_policy_loss
from opdkern.ops.teacher_top_k import linear_top_k_divergence
from opdkern.ops.tokens import linear_logprobs, linear_token_loss

__version__ = "0.1.0"

__all__ = [
    "Head",
    "Matches",
    "divergence",
    "group_advantages",
    "linear_divergence",
    "linear_logprobs",
    "linear_opd_loss",
    "linear_policy_loss",
    "linear_token_loss",
    "linear_top_k_divergence",
    "match_turns",
    "nn",
    "opd_advantages",
    "outcome_advantages",
    "rectify_gaps",
    "rollout_weights",
    "span_credit",
]
