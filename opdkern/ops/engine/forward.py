"""The forward pass, over chunks of whole rows. Given an upstream gradient it is the single pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from opdkern import kernels
from opdkern.ops.engine.call import Call, scorer_for
from opdkern.ops.engine.problem import Needs, Operands, Spec
from opdkern.ops.engine.rows import Index, LiveRows, chunks
from opdkern.ops.engine.scorers import Tiles, Upstream
from opdkern.ops.engine.sources import as_tile, padded
from opdkern.ops.engine.values import checked_values
from opdkern.ops.engine.workspace import Workspace


class Scored(NamedTuple):
    """Shapes never depend on the mask's values. Whatever a schedule does not use is empty."""

    outputs: Tensor  # [rows, outputs], zero at masked rows
    order: Tensor  # with `size`, the live rows; the tensors below hold those rows first
    size: Tensor  # on the CPU, so that backward need not wait
    saved: Tensor  # recompute: the scorer's statistics
    hidden_sum: Tensor  # single pass: gradients, not yet scaled or rounded
    head_store: Tensor  # see `keeps_logit_gradient`
    bias_sum: Tensor


def keeps_logit_gradient(live_rows: int, vocab: int, head_store: Tensor) -> bool:
    """Whether the store holds the gradient of the logits, from which backward makes the head's in one product.

    It does while that is smaller than the head's gradient in fp32, which it holds otherwise.
    """
    return live_rows * padded(vocab) <= head_store.numel()


def head_sum(head_store: Tensor, spec: Spec) -> Tensor:
    return head_store.view(spec.sum_dtype).view(spec.vocab, -1)


def result_layout(
    operands: Operands, spec: Spec, needs: Needs, single_pass: bool
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shapes and types of the last four fields of `Scored`."""
    backend = kernels.select(operands.hidden.device, spec.sum_dtype)
    rows, width, operand_dtype = operands.rows, operands.hidden.shape[-1], backend.operand_dtype(spec.dtype)
    store = torch.sym_min(
        rows * padded(spec.vocab), spec.vocab * width * (spec.sum_dtype.itemsize // operand_dtype.itemsize)
    )
    return [
        ((rows if any(needs) and not single_pass else 0, scorer_for(backend, spec).saved_width), spec.sum_dtype),
        ((rows if single_pass and needs.hidden else 0, width), spec.sum_dtype),
        ((store if single_pass and needs.weight else 0,), operand_dtype),
        ((spec.vocab if single_pass and needs.bias else 0,), spec.sum_dtype),
    ]


def forward(operands: Operands, spec: Spec, needs: Needs, upstream_at: Callable[[Index], Upstream] | None) -> Scored:
    call = Call(operands, spec, needs)
    live = LiveRows.of(operands.mask, operands.rows, call.device)
    layout = result_layout(operands, spec, needs, upstream_at is not None)
    result = Scored(
        call.empty(live.total, len(spec.outputs)).zero_(),
        live.order,
        torch.tensor(live.size, device="cpu"),
        *(call.empty(*shape, dtype=dtype) for shape, dtype in layout),
    )
    result.bias_sum.zero_()
    with checked_values(operands, spec.vocab) as flat:
        if live.size and call.projections:
            _score_projected(call, live, flat, upstream_at, result)
        elif live.size:
            for part in chunks(live.size, Workspace(call.backend, spec, []).chunk_rows(gradient=any(needs))):
                index = live.positions(part)
                result.outputs[index] = call.scorer.score(call.given_tiles(index), _saved(call, result, part))
    return result


def _saved(call: Call, result: Scored, part: slice) -> Tensor:
    return result.saved[part] if len(result.saved) else call.empty(part.stop - part.start, call.scorer.saved_width)


def _score_projected(
    call: Call, live: LiveRows, flat: Operands, upstream_at: Callable[[Index], Upstream] | None, result: Scored
) -> None:
    backend, needs, vocab, student = call.backend, call.needs, call.spec.vocab, call.projections[0]
    keep = needs.weight and keeps_logit_gradient(live.size, vocab, result.head_store)
    needs_tile = upstream_at is not None and not keep
    workspace = Workspace(backend, call.spec, call.projections, result.head_store.nbytes)
    panels = workspace.plan_panels()
    parts = list(chunks(live.size, workspace.chunk_rows(gradient=needs_tile)))
    most_rows = max(part.stop - part.start for part in parts)
    gradient_buffer = call.reserve_tiles(call.projections, most_rows, vocab, gradient=needs_tile)

    for part in parts:
        index = live.positions(part)
        hiddens = [projection.hidden_rows(index) for projection in call.projections]
        logits = (model.whole_rows(hidden, panels) for model, hidden in zip(call.projections, hiddens, strict=True))
        given = {name: values[index] for name in Tiles._fields[2:] if (values := getattr(flat, name)) is not None}
        tiles = Tiles(*logits, **given)  # type: ignore[arg-type]
        if upstream_at is None:
            result.outputs[index] = call.scorer.score(tiles, _saved(call, result, part))
            continue

        hidden = hiddens[0]
        buffer = result.head_store[part.start * padded(vocab) :] if keep else gradient_buffer
        gradient = as_tile(buffer, len(hidden), vocab)
        saved = _saved(call, result, part)
        result.outputs[index] = call.scorer.score_with_gradient(tiles, saved, upstream_at(index), gradient)
        if needs.hidden:
            for columns in panels:
                weight = student.weight_rows(columns)
                backend.matmul(gradient[:, columns], weight, result.hidden_sum[part], add=columns.start > 0)
        if needs.weight and not keep:
            backend.matmul(gradient.T, hidden, head_sum(result.head_store, call.spec), add=part.start > 0)
        if needs.bias:
            add_column_sums(call, gradient, result.bias_sum)


def add_column_sums(call: Call, gradient: Tensor, out: Tensor) -> None:
    # As a product, because torch's sum would first widen the whole tile on a CPU.
    call.backend.matmul(gradient.new_ones(1, len(gradient)), gradient, out[None], add=True)
