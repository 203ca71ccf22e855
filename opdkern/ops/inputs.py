"""Turns a loss's arguments into what the engine takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from opdkern.ops import checks
from opdkern.ops.engine.problem import Operands, Spec
from opdkern.ops.head import Head, checked_head


class Model(NamedTuple):
    """One model's side of a call, with the temperature folded in."""

    states: Tensor
    weight: Tensor | None
    bias: Tensor | None
    vocab: int
    dtype: torch.dtype
    scale: float
    cap: float


def _precision(hidden: Tensor, weight: Tensor) -> torch.dtype:
    dtype, device_type = torch.promote_types(hidden.dtype, weight.dtype), hidden.device.type
    if dtype != torch.float64 and not hidden.is_meta and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return dtype


def projected_model(
    prefix: str, hidden: Tensor, head: Head | Tensor, temperature: float, device: torch.device | None = None
) -> Model:
    temperature = checks.number("temperature", temperature, 0, above=True)
    checks.floats(f"{prefix}hidden", hidden, device)
    head = checked_head(f"{prefix}head", head, f"{prefix}hidden", hidden)
    assert head.vocab_size is not None
    transform = head.scale / temperature, (head.softcap or 0.0) / temperature
    return Model(hidden, head.weight, head.bias, head.vocab_size, _precision(hidden, head.weight), *transform)


def problem(student: Model, mask: Tensor | None, max_workspace: int | None) -> tuple[Operands, Spec]:
    if max_workspace is not None:
        max_workspace = int(checks.number("max_workspace", max_workspace, 1))
    if mask is not None:
        checks.per_token("mask", mask, student.states.shape[:-1], student.states.device)
    operands = Operands(student.states, student.weight, student.bias, mask=mask)
    return operands, Spec(student.vocab, student.dtype, student.scale, student.cap, max_workspace)


def token_problem(
    hidden: Tensor,
    head: Head | Tensor,
    tokens: Tensor,
    temperature: float,
    mask: Tensor | None,
    max_workspace: int | None,
) -> tuple[Operands, Spec]:
    operands, spec = problem(projected_model("", hidden, head, temperature), mask, max_workspace)
    return operands._replace(tokens=checked_ids(tokens, hidden)), spec


def checked_ids(tokens: Tensor, hidden: Tensor) -> Tensor:
    checks.per_token("tokens", tokens, hidden.shape[:-1], hidden.device)
    checks.ids("tokens", tokens)
    return tokens
