"""The two schedules as autograd sees them. This is all of the engine that the losses call."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdkern.ops.engine import library
from opdkern.ops.engine.forward import forward
from opdkern.ops.engine.problem import Needs, Operands, Spec, needs_of
from opdkern.ops.engine.results import Scored
from opdkern.ops.engine.rows import Index
from opdkern.ops.engine.scorers import Upstream
from opdkern.ops.engine.workspace import allows_single_pass

_OPERANDS = len(Operands._fields)


def _detached(operands: Operands) -> Operands:
    return Operands(*(None if operand is None else operand.detach() for operand in operands))  # type: ignore[arg-type]


def _run_backward(op: Callable[..., Any], ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("opdkern's losses have no second derivative, so create_graph=True cannot pass through them")
    saved = ctx.saved_tensors
    operands = _detached(Operands(*saved[: ctx.operand_count]))
    gradients = op(*operands, *ctx.spec, *ctx.needs, *saved[ctx.operand_count :], *arguments)
    return None, None, *(gradient if needed else None for gradient, needed in zip(gradients, ctx.needs, strict=True))


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, needs: Needs, *tensors: Any) -> Tensor:
        scored = Scored(*library.score(*_detached(Operands(*tensors)), *spec, *needs, None))
        ctx.spec, ctx.needs, ctx.operand_count = spec, needs, _OPERANDS
        ctx.save_for_backward(*tensors, scored.order, scored.size, scored.saved)
        return scored.outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_run_backward(library.recompute, ctx, upstream), *[None] * (_OPERANDS - 3)


class _Finish(torch.autograd.Function):
    """A zero whose gradients are those that a single pass has summed."""

    @staticmethod
    def forward(ctx: Any, spec: Spec, needs: Needs, *tensors: Any) -> Tensor:
        ctx.spec, ctx.needs, ctx.operand_count = spec, needs, 3
        ctx.save_for_backward(*tensors)
        return tensors[0].new_zeros((), dtype=spec.sum_dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        last_use = not torch.compiler.is_compiling() and not torch._C._autograd._get_current_graph_task_keep_graph()
        return *_run_backward(library.finish, ctx, upstream, last_use), *[None] * 6


def recomputed(operands: Operands, spec: Spec) -> Tensor:
    """Differentiable [rows, outputs]. Forward keeps only statistics, and backward projects again."""
    needs = needs_of(operands)
    if any(needs):
        return _Recompute.apply(spec, needs, *operands[:3], *_detached(operands)[3:])
    return library.score(*_detached(operands), *spec, *needs, None)[0]


def suits_single_pass(operands: Operands, spec: Spec) -> bool:
    needs = needs_of(operands)
    # Given logits cost nothing to read again, and an fp16 gradient must wait for its loss scale.
    projects_in_forward = operands.weight is not None and spec.dtype != torch.float16
    return any(needs) and projects_in_forward and allows_single_pass(operands, spec, needs)


def suits_sampling(operands: Operands, spec: Spec) -> bool:
    """Whether a single pass may sample the vocabulary. On a GPU, each sample's size would cost a wait."""
    # Triton's interpreter, which runs on CPU tensors, stands for a GPU.
    on_cpu = operands.hidden.is_cpu and os.environ.get("OPDKERN_BACKEND") != "triton"
    return on_cpu and spec.sum_dtype == torch.float32 and suits_single_pass(operands, spec)


def single_pass(
    operands: Operands, spec: Spec, upstream: Tensor | Callable[[Index], Upstream]
) -> tuple[Tensor, Tensor]:
    """Constant [rows, outputs], and a zero to add to the scalar loss, which carries its gradients.

    `upstream` is the loss's gradient by the outputs: [rows, 1] for a divergence, or found chunk by chunk (eager only).
    """
    needs = needs_of(operands)
    if isinstance(upstream, Tensor):
        scored = Scored(*library.score(*_detached(operands), *spec, *needs, upstream.detach()))
    else:
        with torch.no_grad():
            scored = forward(_detached(operands), spec, needs, upstream)
    sums = scored.order, scored.size, scored.hidden_sum, scored.head_store, scored.head_slots, scored.bias_sum
    return scored.outputs, _Finish.apply(spec, needs, *operands[:3], *sums)
