"""Log-probs of given tokens, and losses that are functions of them."""

# torch.compile cannot evaluate the annotations of nested functions.
from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdkern.ops import checks
from opdkern.ops.engine import schedules
from opdkern.ops.engine.problem import Operands, Spec
from opdkern.ops.engine.rows import Index
from opdkern.ops.head import Head
from opdkern.ops.inputs import token_problem
from opdkern.ops.reduction import Reducer, Reduction, named_outputs

# Flat log-probs and entropies of some tokens, and which tokens those are -> their flat losses.
Objective = Callable[[Tensor, Tensor, Index], Tensor]
EVERY_TOKEN = slice(None)

# A caller's objective sees every token once for each chunk. Past this many that would outweigh a second projection.
_MAX_SINGLE_PASS_TOKENS = 1 << 17


def linear_logprobs(
    hidden: Tensor,
    head: Head | Tensor,
    tokens: Tensor,
    *,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    return_entropy: bool = False,
    max_workspace: int | None = None,
) -> Any:
    """The log-prob that each hidden state ([..., width]) gives its token ([...]); nothing is shifted.

    With `return_entropy`, returns (logprobs, entropy). Both are differentiable, and zero at masked tokens.
    """
    operands, spec = token_problem(hidden, head, tokens, temperature, mask, max_workspace)
    logprobs, entropy = named_outputs(schedules.recomputed(operands, spec), spec, tokens.shape).values()
    return (logprobs, entropy) if return_entropy else logprobs


def linear_token_loss(
    hidden: Tensor,
    head: Head | Tensor,
    tokens: Tensor,
    objective: Callable[..., Tensor],
    *,
    with_entropy: bool = False,
    spans_tokens: bool = False,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: Reduction = "token_mean",
    normalizer: float | Tensor | None = None,
    max_workspace: int | None = None,
    return_stats: bool = False,
) -> Any:
    """Reduces `objective(logprobs)`, or `objective(logprobs, entropy)` if `with_entropy`.

    The objective takes and returns tensors in the shape of `tokens`, and may use any other tensors, trainable ones
    too. It is called several times, with zeros for the tokens not yet scored. Where one token's loss depends on
    another's log-prob, that is found out and the loss is computed again; `spans_tokens=True` saves the first attempt.

    Returns the loss, and with `return_stats` also a dict of per-token "logprobs" and "entropy".
    """
    if not callable(objective):
        raise TypeError(f"objective must be a function of the log-probs; got {type(objective).__name__}")
    operands, spec = token_problem(hidden, head, tokens, temperature, mask, max_workspace)
    reducer = Reducer(operands, spec, weights, reduction, normalizer)

    def flat_objective(logprobs: Tensor, entropy: Tensor, index: Index) -> Tensor:
        inputs = [values.new_zeros(operands.rows) for values in (logprobs, entropy)]
        inputs[0][index], inputs[1][index] = logprobs, entropy
        losses = objective(*(values.view(tokens.shape) for values in inputs[: 1 + with_entropy]))
        checks.per_token("the objective's result", losses, tokens.shape, tokens.device)
        return losses.reshape(-1)[index]

    one_pass = not spans_tokens and not torch.compiler.is_compiling() and operands.rows <= _MAX_SINGLE_PASS_TOKENS
    loss, outputs = token_loss(operands, spec, reducer, flat_objective, pointwise=None if one_pass else False)
    return (loss, named_outputs(outputs, spec, tokens.shape)) if return_stats else loss


def token_loss(
    operands: Operands, spec: Spec, reducer: Reducer, objective: Objective, *, pointwise: bool | None
) -> tuple[Tensor, Tensor]:
    """The loss, and the constant [rows, 2] log-probs and entropies.

    `pointwise` says whether each token's loss depends on that token's values alone; None has it checked.
    """

    def loss_of(outputs: Tensor) -> Tensor:
        return reducer(objective(outputs[:, 0], outputs[:, 1], EVERY_TOKEN).reshape(reducer.shape))

    # A registered op cannot call an objective, so a compiled graph recomputes.
    eager = not torch.compiler.is_compiling()
    if pointwise is not False and eager and reducer.is_scalar and schedules.suits_single_pass(operands, spec):
        factors = reducer.factors.detach().reshape(-1)
        assumed = factors.new_zeros(len(factors), 2)

        def upstream(outputs: Tensor, index: Index) -> Tensor:
            assumed[index] = gradient = _gradient(objective, outputs, index, factors[index])
            return gradient

        outputs, gradient_carrier = schedules.single_pass(
            operands, spec, lambda index: lambda rows: upstream(rows, index)
        )
        if pointwise or _agrees(assumed, _gradient(objective, outputs, EVERY_TOKEN, factors), reducer):
            return loss_of(outputs) + gradient_carrier, outputs
        del gradient_carrier
    outputs = schedules.recomputed(operands, spec)
    return loss_of(outputs), outputs.detach()


def _gradient(objective: Objective, outputs: Tensor, index: Index, factors: Tensor) -> Tensor:
    """The gradient of the reduced loss by these tokens' outputs."""
    # The identity hooks keep this graph out of any activation checkpoint around the loss.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        outputs = outputs.detach().requires_grad_()
        losses = objective(outputs[:, 0], outputs[:, 1], index)
        if not losses.requires_grad:
            return torch.zeros_like(outputs)
        # Retained, since the objective may use tensors that have a graph of their own.
        return torch.autograd.grad(
            losses, outputs, factors.to(losses.dtype), retain_graph=True, materialize_grads=True
        )[0]


def _agrees(assumed: Tensor, actual: Tensor, reducer: Reducer) -> bool:
    return bool(((assumed == actual) | ~reducer.scored.reshape(-1, 1)).all())
