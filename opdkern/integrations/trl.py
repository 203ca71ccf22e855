"""TRL's trainers, with its vocabulary-sized kernels replaced by ours. All the rest remains TRL's own code."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import opdkern
from opdkern import Head
from opdkern.integrations.hooks import Hook

try:
    import trl
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. The TRL drop-ins need: pip install 'opdkern[trl]'", name=error.name) from error

_hook = partial(Hook, tested="1.21.1")
_DIVERGENCE = _hook("trl.trainer.distillation_trainer", "_chunked_divergence_loss")
_LOGPROBS = _hook("trl.trainer.utils", "_ChunkedLogProbFunction")
_DROPS_MASKED_TOKENS = _hook("trl.trainer.utils", "_use_triton")
_SCORING_PASS = _hook("trl.trainer.grpo_trainer", "GRPOTrainer._get_per_token_logps_and_entropies")
_DIVERGENCE_PARAMETERS = (
    "student_hidden_states teacher_hidden_states student_lm_head_weight teacher_lm_head_weight completion_mask beta "
    "num_items_in_batch student_lm_head_bias teacher_lm_head_bias student_logit_scale teacher_logit_scale "
    "student_final_logit_softcapping teacher_final_logit_softcapping temperature vocab_size"
)
_LOGPROBS_PARAMETERS = (
    "ctx hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale outputs support_ids "
    "score_ids vocab_size"
)
_hook("trl", "DistillationTrainer").require()


class DistillationTrainer(trl.DistillationTrainer):
    """`trl.DistillationTrainer`. With `regulation` it trains on `opdkern.linear_opd_loss`'s sampled-token estimate."""

    def __init__(
        self,
        model: Any,
        teacher_model: Any = None,
        args: Any = None,
        *others: Any,
        regulation: Literal["clip", "log_scale"] | None = None,
        bounds: tuple[float, float] = (-10.0, 10.0),
        **named: Any,
    ) -> None:
        _DIVERGENCE.require(_DIVERGENCE_PARAMETERS)
        self.regulation, self.bounds = regulation, bounds
        # Checks the two options before a model loads.
        opdkern.opd_advantages(torch.zeros(1), torch.zeros(1), regulation=regulation, bounds=bounds)
        if regulation and args is not None and args.beta != 1:
            raise ValueError(f"regulation={regulation!r} estimates the reverse KL, so beta must be 1; got {args.beta}")
        _refuse_zero3(args)
        super().__init__(model, teacher_model, args, *others, **named)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        clipped_and_scored = torch.zeros(2, device=self.accelerator.device)
        with _DIVERGENCE.swapped(partial(self._loss, self._tokens_by_teacher(inputs), clipped_and_scored)):
            result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if self.regulation == "clip":
            clipped, scored = self.accelerator.reduce(clipped_and_scored, reduction="sum").tolist()
            metrics = self._metrics["train" if self.model.training else "eval"]
            metrics["advantage_clip_fraction"].append(clipped / max(scored, 1))
        return result

    def _tokens_by_teacher(self, inputs: dict[str, Any]) -> Iterator[Tensor]:
        """TRL takes one loss for each teacher that has rows, in this order, and does not pass on the tokens."""
        tokens = inputs["completion_ids"]
        row_teachers = inputs.get("teacher_id", [None] * len(tokens))
        for teacher in self.teacher_models:
            if teacher in row_teachers:
                yield tokens[[row for row, name in enumerate(row_teachers) if name == teacher]]

    def _loss(
        self,
        sampled_tokens: Iterator[Tensor],
        clipped_and_scored: Tensor,
        hidden: Tensor,
        teacher_hidden: Tensor,
        weight: Tensor,
        teacher_weight: Tensor,
        mask: Tensor,
        beta: float,
        *,
        num_items_in_batch: Any,
        temperature: float,
        **heads: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        head = _head("student", weight, hidden, heads)
        teacher_head = _head("teacher", teacher_weight, teacher_hidden, heads)
        shared: dict[str, Any] = {"mask": mask, "temperature": temperature}
        normalizer = torch.as_tensor(num_items_in_batch, device=hidden.device)
        loss_options: dict[str, Any] = shared | {"normalizer": normalizer, "return_stats": True}
        scored = mask.count_nonzero()
        if self.regulation is None:
            loss, stats = opdkern.linear_divergence(
                hidden, head, teacher_hidden, teacher_head, kind="jsd", beta=beta, **loss_options
            )
        else:
            tokens = next(sampled_tokens).to(hidden.device)
            with torch.no_grad():
                target = opdkern.linear_logprobs(teacher_hidden, teacher_head, tokens, **shared)
            loss_options |= {"regulation": self.regulation, "bounds": self.bounds}
            loss, stats = opdkern.linear_opd_loss(hidden, head, tokens, teacher_logprobs=target, **loss_options)
            counts = torch.stack([stats["advantage_clip_fraction"] * scored, scored])
            clipped_and_scored += counts.to(clipped_and_scored)
        return loss, stats["entropy"].sum(), scored


class GRPOTrainer(trl.GRPOTrainer):
    """`trl.GRPOTrainer`, with the log-probs and entropies of the policy, old policy and reference from our op."""

    def __init__(self, model: Any, reward_funcs: Any = None, args: Any = None, *others: Any, **named: Any) -> None:
        _LOGPROBS.require(_LOGPROBS_PARAMETERS, within="forward")
        _DROPS_MASKED_TOKENS.require("device")
        _SCORING_PASS.require()
        _refuse_zero3(args)
        if args is not None and args.use_vllm and args.vllm_importance_sampling_correction:
            filters = {"top_p": args.top_p < 1, "top_k": (args.top_k or 0) > 0, "min_p": bool(args.min_p)}
            if any(filters.values()):
                raise _truncated_sampling(" and ".join(name for name, used in filters.items() if used))
        super().__init__(model, reward_funcs, args, *others, **named)

    # `compute_loss` would cover only the training pass, and a ratio needs both its sides from one kernel.
    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        # Without Triton, TRL would also project prompts and padding.
        with _LOGPROBS.swapped(_logprobs, method="apply"), _DROPS_MASKED_TOKENS.swapped(_always):
            return super()._get_per_token_logps_and_entropies(*args, **kwargs)


def _always(_device: torch.device) -> bool:
    return True


def _logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    temperature: float,
    _tile_width: int,
    softcap: float | None,
    scale: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    vocab_size: int | None,
) -> tuple[Tensor | None, ...]:
    if support_ids is not None:
        raise _truncated_sampling("a sampling_mask")
    unsupported = sorted({*outputs} - {"log_probs", "entropy"}) + ["score_ids"] * (score_ids is not None)
    if unsupported:
        raise ValueError(f"opdkern's GRPOTrainer gives log_probs and entropy only; got {', '.join(unsupported)}")
    head = Head(weight, bias, scale, softcap, vocab_size)
    logprobs, entropy = opdkern.linear_logprobs(hidden, head, tokens, temperature=temperature, return_entropy=True)
    return logprobs, entropy if "entropy" in outputs else None, None, None, None, None


def _head(role: str, weight: Tensor, hidden: Tensor, options: dict[str, Any]) -> Head:
    bias = options[f"{role}_lm_head_bias"]
    # Under FSDP2, TRL hands over a head that is still sharded, in the master weights' type.
    if isinstance(weight, DTensor):
        weight, bias = weight.full_tensor().to(hidden.dtype), None if bias is None else bias.full_tensor()
    transform = options[f"{role}_logit_scale"], options[f"{role}_final_logit_softcapping"]
    return Head(weight, bias, *transform, options["vocab_size"])


def _refuse_zero3(args: Any) -> None:
    plugin = None if args is None else args.deepspeed_plugin
    if plugin is not None and plugin.zero_stage == 3:
        raise ValueError(
            "opdkern does not support deepspeed with ZeRO stage 3; use stage 2, FSDP2 or TRL's own trainer"
        )


def _truncated_sampling(cause: str) -> ValueError:
    return ValueError(
        f"opdkern does not support vllm_importance_sampling_correction with {cause}: TRL then normalises log-probs "
        "over each token's candidates. Turn off one of them, or use TRL's own trainer"
    )
