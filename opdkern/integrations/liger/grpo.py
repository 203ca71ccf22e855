"""Liger's GRPO loss: eight objectives, each a function of the sampled tokens' log-probs."""

import math
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import opdkern
from opdkern import Head
from opdkern.integrations.liger.options import OptionsModule

_CLIPPED_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")
_TOKEN_LEVEL_TYPES = ("cispo", "sapo", "vespo")
# VESPO's bounds on a log-ratio.
_LOG_FLOOR, _LOG_LIMIT = math.log(1e-8), 20.0


class _Constants(NamedTuple):
    """Each is [sequences, tokens] or [sequences, 1]."""

    mask: Tensor
    advantages: Tensor
    old_logprobs: Tensor | None
    ref_logprobs: Tensor | None
    sampler_ratio: Tensor | None

    def sequence_sums(self, values: Tensor) -> Tensor:
        return torch.where(self.mask != 0, values * self.mask, 0).sum(1, keepdim=True)


@dataclass(eq=False)
class LigerFusedLinearGRPOLoss(OptionsModule):
    """Returns the loss and a tuple of metrics: the mean KL unless `beta` is zero, then the share of tokens clipped."""

    beta: float = 0.04
    compiled: bool = True
    use_ref_model: bool = True
    chunk_size: int = 1
    epsilon_low: float = 0.2
    epsilon_high: float = 0.2
    loss_type: str = "dapo"
    max_completion_length: int | None = None
    importance_sampling_level: str = "token"
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    temperature: float = 1.0
    delta: float | None = None
    use_bias_correction_kl: bool = False
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("temperature", "sapo_temperature_pos", "sapo_temperature_neg")
        self.require_choice("loss_type", _CLIPPED_TYPES + _TOKEN_LEVEL_TYPES)
        self.require_choice("importance_sampling_level", ("token", "sequence"))
        if self.delta is not None:
            self.require_positive("delta")

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: float | Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        by_sequence = self.importance_sampling_level == "sequence"
        if by_sequence and self.loss_type in _TOKEN_LEVEL_TYPES:
            raise ValueError(
                f"Sequence-level importance sampling is not supported for loss_type={self.loss_type!r}: "
                "it needs importance_sampling_level='token'"
            )
        if selected_token_ids.dim() != 2:
            raise ValueError(f"selected_token_ids must be [sequences, tokens]; got {tuple(selected_token_ids.shape)}")
        tokens, per_token, per_sequence = selected_token_ids, selected_token_ids.shape, selected_token_ids.shape[:1]
        mask = _constant("attention_mask", attention_mask, per_token)
        # Liger's "luspo" averages over padding too.
        scored = None if self.loss_type == "luspo" else mask != 0

        ref_logprobs = None
        if self.use_ref_model and ref_per_token_logps is not None:
            if ref_input is not None:
                warnings.warn("ref_input is not needed. Using ref_per_token_logps", stacklevel=4)
            ref_logprobs = _constant("ref_per_token_logps", ref_per_token_logps, per_token)
        elif self.use_ref_model and self.beta:
            if ref_input is None or ref_weight is None:
                raise ValueError("use_ref_model=True needs ref_per_token_logps, or ref_input and ref_weight")
            with torch.no_grad():
                ref_logprobs = opdkern.linear_logprobs(
                    ref_input, Head(ref_weight, ref_bias), tokens, temperature=self.temperature, mask=scored
                )
        old, ratio, ratio_shapes = old_per_token_logps, vllm_is_ratio, (per_token, per_sequence, (len(tokens), 1))
        given = _Constants(
            mask,
            _constant("advantages", advantages, per_sequence),
            None if old is None else _constant("old_per_token_logps", old, per_token),
            ref_logprobs,
            None if ratio is None else _constant("vllm_is_ratio", ratio, *ratio_shapes),
        )
        loss, stats = opdkern.linear_token_loss(
            _input,
            Head(lin_weight, bias),
            tokens,
            lambda logprobs: self._terms(logprobs, given)[0].expand(per_token),
            spans_tokens=by_sequence or (self.loss_type == "vespo" and old is not None),
            temperature=self.temperature,
            mask=scored,
            weights=self._token_weights(mask, num_items_in_batch),
            reduction="sum",
            return_stats=True,
        )
        metrics = self._terms(stats["logprobs"], given)[1]
        return loss, tuple(given.sequence_sums(values).sum() / mask.sum().clamp(min=1) for values in metrics)

    def _terms(self, logprobs: Tensor, given: _Constants) -> tuple[Tensor, list[Tensor]]:
        """The losses, and the values whose means are the metrics."""
        log_ratio = logprobs - (logprobs.detach() if given.old_logprobs is None else given.old_logprobs)
        if self.importance_sampling_level == "sequence":
            log_ratio = given.sequence_sums(log_ratio) / given.mask.sum(1, keepdim=True).clamp(min=1)
        ratio, advantages = log_ratio.exp(), given.advantages
        clipped = torch.zeros_like(ratio, dtype=torch.bool)
        if self.loss_type == "vespo":
            gain = advantages * self._vespo_weights(log_ratio.detach(), given) * logprobs
        elif self.loss_type == "sapo":
            sharpness = torch.where(advantages > 0, self.sapo_temperature_pos, self.sapo_temperature_neg)
            gain = advantages * (4 / sharpness) * (sharpness * (ratio - 1)).sigmoid()
        elif self.loss_type == "cispo":
            gain = advantages * ratio.detach().clamp(max=self.epsilon_high) * logprobs
            clipped = (advantages > 0) & (ratio > self.epsilon_high)
        else:
            bounded = ratio.clamp(1 - self.epsilon_low, 1 + self.epsilon_high)
            capped = ratio if self.delta is None else ratio.clamp(max=self.delta)
            gain = torch.minimum(advantages * capped, advantages * bounded)
            clipped = advantages.sign() * (ratio - bounded) > 0
        if given.sampler_ratio is not None and self.loss_type != "vespo":
            gain = gain * given.sampler_ratio
        if not self.beta:
            return -gain, [clipped]
        kl = torch.zeros_like(logprobs) if given.ref_logprobs is None else _k3(given.ref_logprobs - logprobs)
        kl = kl * ratio if self.use_bias_correction_kl else kl
        return self.beta * kl - gain, [kl, clipped]

    def _vespo_weights(self, log_ratio: Tensor, given: _Constants) -> Tensor:
        """w^k exp(rate (1 - w)), where w is the whole sequence's ratio."""
        log_w = given.sequence_sums(log_ratio.clamp(-_LOG_LIMIT, _LOG_LIMIT))
        if given.sampler_ratio is not None:
            log_w = log_w + given.sampler_ratio.log().clamp(_LOG_FLOOR, _LOG_LIMIT).sum(1, keepdim=True)
        log_w, negative = log_w.clamp(_LOG_FLOOR, _LOG_LIMIT), given.advantages < 0
        k = torch.where(negative, self.vespo_k_neg, self.vespo_k_pos)
        rate = torch.where(negative, self.vespo_lambda_neg, self.vespo_lambda_pos).clamp(min=1e-4)
        return (k * log_w - rate * log_w.expm1()).exp().nan_to_num(0, 0)

    def _token_weights(self, mask: Tensor, step_tokens: float | Tensor | None) -> Tensor:
        """Each token's share of the loss."""
        lengths = mask.sum(1, keepdim=True)
        if self.loss_type in ("grpo", "sapo"):
            return mask / (len(mask) * lengths.clamp(min=1))
        if self.loss_type == "luspo":
            return lengths.expand_as(mask) / mask.numel()
        if self.loss_type == "bnpo":
            return mask / lengths.sum().clamp(min=1)
        if self.loss_type == "dr_grpo":
            if not self.max_completion_length:
                raise ValueError(f"loss_type='dr_grpo' needs max_completion_length; got {self.max_completion_length}")
            return mask / (len(mask) * self.max_completion_length)
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        total = lengths.sum() if step_tokens is None else torch.as_tensor(step_tokens).to(mask)
        if step_tokens is None and ranks > 1:
            dist.all_reduce(total)
        return mask / (total / ranks).clamp(min=1)


def _k3(gap: Tensor) -> Tensor:
    """exp(gap) - gap - 1. Autograd's own slope for it cancels to nothing near zero."""
    slope = gap.detach().expm1()
    return (slope - gap.detach()) + slope * (gap - gap.detach())


def _constant(name: str, values: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    if values.shape not in shapes:
        allowed = " or ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"{name} must have shape {allowed}; got {tuple(values.shape)}")
    return values.detach().float() if values.dim() == 2 else values.detach().float()[:, None]
