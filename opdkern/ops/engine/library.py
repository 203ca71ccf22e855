"""The engine's passes as registered ops, which torch.compile treats as opaque."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdkern.ops.engine import backward, forward
from opdkern.ops.engine.problem import Needs, Operands, Spec
from opdkern.ops.engine.results import Scored, result_layout
from opdkern.ops.engine.rows import LiveRows
from opdkern.ops.registration import register, schema_arguments


def _register(name: str, tensors: str, results: int, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """An op takes the fields of `Operands`, `Spec` and `Needs`, flattened, and then some tensors of its own."""
    fields = schema_arguments(Operands) + schema_arguments(Spec, "spec_") + schema_arguments(Needs, "needs_")
    spec_start, needs_start = len(Operands._fields), len(Operands._fields) + len(Spec._fields)

    def regrouped(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: tuple(
            function(
                Operands(*args[:spec_start]),
                Spec(*args[spec_start:needs_start]),
                Needs(*args[needs_start : len(fields)]),
                *args[len(fields) :],
            )
        )

    schema = f"({', '.join(fields)}, {tensors}) -> ({', '.join(['Tensor'] * results)})"
    register(name, schema, regrouped(run), regrouped(fake))


def _forward(operands: Operands, spec: Spec, needs: Needs, upstream: Tensor | None) -> Scored:
    return forward.forward(operands, spec, needs, None if upstream is None else upstream.__getitem__)


def _fake_forward(operands: Operands, spec: Spec, needs: Needs, upstream: Tensor | None) -> Scored:
    new = operands.hidden.new_empty
    return Scored(
        new((operands.rows, len(spec.outputs)), dtype=spec.sum_dtype),
        new(0 if operands.mask is None else operands.rows, dtype=torch.long),
        new((), dtype=torch.long, device="cpu"),
        *(new(shape, dtype=dtype) for shape, dtype in result_layout(operands, spec, needs, upstream is not None)),
    )


def _with_live_rows(function: Callable[..., backward.Gradients]) -> Callable[..., backward.Gradients]:
    return lambda operands, spec, needs, order, size, *rest: function(
        operands, spec, needs, LiveRows(order, int(size), operands.rows), *rest
    )


def _fake_gradients(operands: Operands, spec: Spec, needs: Needs, *_: Any) -> list[Tensor]:
    return [
        operand.new_empty(operand.shape)
        if needed and operand is not None
        else operands.hidden.new_empty(0, dtype=spec.sum_dtype)
        for operand, needed in zip(operands[:3], needs, strict=True)
    ]


_LIVE = "Tensor order, Tensor size"
_register("score", "Tensor? upstream", len(Scored._fields), _forward, _fake_forward)
_register(
    "recompute", f"{_LIVE}, Tensor saved, Tensor upstream", 3, _with_live_rows(backward.recompute), _fake_gradients
)
_register(
    "finish",
    f"{_LIVE}, Tensor hidden_sum, Tensor head_store, Tensor head_slots, Tensor bias_sum, Tensor factor, bool last_use",
    3,
    _with_live_rows(backward.finish),
    _fake_gradients,
)

score = torch.ops.opdkern.score.default
recompute = torch.ops.opdkern.recompute.default
finish = torch.ops.opdkern.finish.default
