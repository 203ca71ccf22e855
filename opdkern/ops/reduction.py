"""From per-token values to a loss: mask, weights and normaliser."""

from typing import Literal, get_args

import torch
from torch import Tensor

from opdkern.ops import checks
from opdkern.ops.engine.problem import Operands, Spec

Reduction = Literal["token_mean", "sequence_mean", "sum", "none"]
Stats = dict[str, Tensor]
_REDUCTIONS = get_args(Reduction)


class Reducer:
    """Every reduction is a sum of per-token values times `factors`, which are known before the values are."""

    def __init__(
        self,
        operands: Operands,
        spec: Spec,
        weights: Tensor | None,
        reduction: Reduction,
        normalizer: float | Tensor | None,
    ) -> None:
        checks.choice("reduction", reduction, _REDUCTIONS)
        self.shape, self.dtype, device = operands.hidden.shape[:-1], spec.sum_dtype, operands.hidden.device
        self.is_scalar = reduction != "none"
        self.scored = (
            torch.ones(self.shape, dtype=torch.bool, device=device) if operands.mask is None else operands.mask != 0
        )
        factors = self.scored.to(self.dtype)

        if reduction in ("sum", "none"):
            checks.unused("normalizer", normalizer, None, 'reduction="token_mean" or "sequence_mean"')
        else:
            counted = self.scored
            if reduction == "sequence_mean":
                lengths = self.scored.sum(-1, keepdim=True)
                factors, counted = factors / lengths.clamp(min=1), lengths > 0
            factors = factors / (counted.sum().clamp(min=1) if normalizer is None else _checked(normalizer, device))
        if weights is not None:
            checks.per_token("weights", weights, self.shape, device)
            factors = factors * self.select(weights.to(self.dtype))
        self.factors = self.select(factors)

    def select(self, values: Tensor) -> Tensor:
        """Zero at masked tokens, whatever stood there."""
        return torch.where(self.scored, values, 0)

    def __call__(self, values: Tensor) -> Tensor:
        weighted = self.select(values) * self.factors
        return weighted.sum() if self.is_scalar else weighted

    def mean(self, values: Tensor) -> Tensor:
        """A statistic: the plain mean over this call's scored tokens."""
        return self.select(values.detach().to(self.dtype)).sum() / self.scored.sum().clamp(min=1)


def _checked(normalizer: float | Tensor, device: torch.device) -> float | Tensor:
    if not isinstance(normalizer, Tensor):
        return checks.number("normalizer", normalizer, 0)
    checks.tensor("normalizer", normalizer, None if normalizer.is_cpu else device)
    if normalizer.numel() != 1:
        raise ValueError(f"normalizer must be one number; got shape {tuple(normalizer.shape)}")
    return normalizer.reshape(())


def named_outputs(outputs: Tensor, spec: Spec, shape: torch.Size) -> Stats:
    """The engine's per-token outputs, each in the shape of the tokens and in memory of its own."""
    return {name: outputs[:, column].reshape(shape).clone() for column, name in enumerate(spec.outputs)}
