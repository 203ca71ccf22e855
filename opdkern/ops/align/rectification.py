"""The teacher's gap on a turn, mixed with its gaps under the privileged prompts of the matched turns."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from opdkern import kernels
from opdkern.kernels.interface import Rectification
from opdkern.ops import checks
from opdkern.ops.align.layout import flat_fp32, token_layout, vector
from opdkern.ops.registration import register, schema_arguments

Aggregation = Literal["probability_mixture", "log_mean"]
_AGGREGATIONS = get_args(Aggregation)


def _rectify(*args: Any) -> Tensor:
    return kernels.select(args[0].device, torch.float32).rectify(Rectification(*args[:-1]), args[-1])


register(
    "rectify",
    f"({', '.join(schema_arguments(Rectification))}, bool mixture) -> Tensor",
    _rectify,
    lambda *args: torch.empty_like(Rectification(*args[:-1]).logprobs),
)


def rectify_gaps(
    logprobs: Tensor,
    teacher_logprobs: Tensor,
    cross_logprobs: Tensor,
    token_counts: Tensor,
    *,
    weights: Tensor,
    alpha: Tensor,
    aggregation: Aggregation = "probability_mixture",
) -> Tensor:
    """`(1 - alpha) * teacher_logprobs + alpha * aligned - logprobs` for each token, in fp32, and zero on padding.

    The log-probs are [turns, tokens], padded on the right, or packed into one dimension; `token_counts` is [turns].
    `cross_logprobs[k]` has the same shape: each turn's own tokens, scored under its k-th source's privileged prompt.
    `aligned` is the log of their mixture under `weights`, or their weighted mean. `weights` and `alpha` come from
    `match_turns`, and cross log-probs are not read where either is zero.
    """
    checks.choice("aggregation", aggregation, _AGGREGATIONS)
    checks.floats("logprobs", logprobs)
    device = logprobs.device
    checks.floats("weights", weights, device)
    if weights.dim() != 2 or not weights.numel():
        raise ValueError(f"weights must be [turns, sources], with neither size zero; got {tuple(weights.shape)}")
    turns, sources = weights.shape
    layout = token_layout("logprobs", logprobs, token_counts, turns)
    checks.per_token("teacher_logprobs", teacher_logprobs, logprobs.shape, device)
    checks.per_token("cross_logprobs", cross_logprobs, torch.Size([sources, *logprobs.shape]), device)
    # With no source there is only the turn's own teacher.
    alpha = torch.where((weights != 0).any(1), vector("alpha", alpha, turns, "turn", device), 0)
    gaps = torch.ops.opdkern.rectify.default(
        *layout,
        flat_fp32(logprobs),
        flat_fp32(teacher_logprobs),
        flat_fp32(cross_logprobs).view(sources, -1),
        flat_fp32(weights).view(turns, sources),
        flat_fp32(alpha),
        aggregation == "probability_mixture",
    )
    return gaps.view(logprobs.shape)
