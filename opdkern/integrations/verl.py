"""Importing this module plugs opdkern into verl: VERL_USE_EXTERNAL_MODULES=opdkern.integrations.verl."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

import opdkern
from opdkern.integrations.hooks import Hook
from opdkern.integrations.turns import span_advantages

_hook = partial(Hook, tested="0.10.0")
_fused_head = _hook("verl.models.transformers.fused_lm_head", "_fused_forward").require(
    "self hidden_states labels temperature backend use_linear_cross_entropy"
)
_registry = _hook("verl.trainer.distillation.losses", "register_distillation_loss").require("loss_settings")
_padding = _hook("verl.workers.utils.padding", "no_padding_2_padding").require("tensor data")
_metric = _hook("verl.utils.metric", "Metric").require()

# verl's loss settings, the model's outputs and the micro-batch -> token advantages and metrics.
_Advantages = Callable[[Any, Any, Any], tuple[Tensor, dict[str, Tensor]]]


def _logprobs_and_entropy(
    layer: Any, hidden: Tensor, labels: Tensor, temperature: float, *_kernel_choice: Any
) -> tuple[Tensor, Tensor]:
    if labels.numel() > hidden.shape[:-1].numel():
        raise ValueError(
            "opdkern scores one token at each position, so it does not support top-k labels (a forward_kl_topk "
            "loss_mode, or score centering). Set use_fused_kernels=False, or run verl without the drop-in"
        )
    if hasattr(layer, "base_layer"):
        raise ValueError("the fused log-probs would skip the adapter on lm_head; take it out of target_modules")
    head = opdkern.Head(layer.weight, layer.bias)
    return opdkern.linear_logprobs(
        hidden.to(head.weight.dtype), head, labels, temperature=temperature, return_entropy=True
    )


def register_regulation(
    name: str, regulation: Literal["clip", "log_scale"], bounds: tuple[float, float] | None = None
) -> None:
    """Adds a distillation `loss_mode`. Without `bounds`, "clip" uses verl's `loss_max_clamp`, or else 10."""

    def advantages(settings: Any, model_output: Any, data: Any) -> tuple[Tensor, dict[str, Tensor]]:
        limit = settings.loss_max_clamp if regulation == "clip" and settings.loss_max_clamp else 10.0
        regulated, stats = opdkern.opd_advantages(
            _padding.no_padding_2_padding(model_output["log_probs"], data),
            _teacher_logprobs(data),
            regulation=regulation,
            bounds=bounds or (-limit, limit),
            mask=_padded(data["response_mask"]),
            return_stats=True,
        )
        return regulated, {"advantage_clip_fraction": stats["clip_fraction"]} if regulation == "clip" else {}

    _register(name, advantages)


def _span_credit(settings: Any, _model_output: Any, data: Any) -> tuple[Tensor, dict[str, Tensor]]:
    if settings.use_task_rewards:
        raise ValueError(f"loss_mode={settings.loss_mode} holds the task's advantage, so set use_task_rewards=False")
    mask, given = _padded(data["response_mask"]).bool(), _padded(data["advantages"])
    outcome = given.gather(1, mask.int().argmax(1, keepdim=True))
    if ((given != outcome) & mask).any():
        raise ValueError(f"loss_mode={settings.loss_mode} needs an adv_estimator with one advantage a row, like grpo")
    return span_advantages(_teacher_logprobs(data) - _padded(data["old_log_probs"]), mask, outcome[:, 0]), {}


def _register(name: str, find_advantages: _Advantages) -> None:
    """This registry is the only one whose functions see the teacher. verl's PPO takes minus their losses."""

    def losses(config: Any, distillation_config: Any, model_output: Any, data: Any) -> tuple[Tensor, dict[str, Any]]:
        settings = distillation_config.distillation_loss
        if not settings.use_policy_gradient:
            raise ValueError(f"loss_mode={name} gives advantages, so it needs use_policy_gradient=True")
        advantages, stats = find_advantages(settings, model_output, data)
        stats["abs_loss"] = advantages.abs().sum() / _padded(data["response_mask"]).sum().clamp(min=1)
        mean = partial(_metric.Metric, _metric.AggregationType.MEAN)
        return -advantages, {f"distillation/{key}": mean(value) for key, value in stats.items()}

    _registry.register_distillation_loss(_registry.DistillationLossSettings(names=name, use_estimator=True))(losses)


def _teacher_logprobs(data: Any) -> Tensor:
    return _padding.no_padding_2_padding(data["teacher_logprobs"], data).squeeze(-1)


def _padded(values: Tensor) -> Tensor:
    return torch.nested.to_padded_tensor(values, 0) if values.is_nested else values


# Every model family and kernel choice of the FSDP and VeOmni engines passes through this function; no registry does.
_fused_head._fused_forward = _logprobs_and_entropy
register_regulation("opdkern_clip", "clip")
register_regulation("opdkern_log_scale", "log_scale")
_register("opdkern_span_credit", _span_credit)
