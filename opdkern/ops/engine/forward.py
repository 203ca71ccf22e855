"""The forward pass, over chunks of whole rows. Given an upstream gradient it is the single pass."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from opdkern.ops.engine.call import Call
from opdkern.ops.engine.problem import Needs, Operands, Spec
from opdkern.ops.engine.results import Scored, head_sum, keeps_logit_gradient, result_layout
from opdkern.ops.engine.rows import Index, LiveRows, chunks
from opdkern.ops.engine.sampled import SampledPass
from opdkern.ops.engine.scorers import Tiles, Upstream
from opdkern.ops.engine.sources import as_tile, padded
from opdkern.ops.engine.values import checked_values
from opdkern.ops.engine.workspace import Workspace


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
        if live.size and spec.sampled:
            assert upstream_at is not None
            SampledPass(call, live, flat.tokens, cast(Tensor, upstream_at(slice(None))), result).run()
        elif live.size and call.projections:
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
    over_teacher = backend.may_overwrite_teacher and len(call.projections) > 1 and not keep
    needs_tile = upstream_at is not None and not keep and not over_teacher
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
        if over_teacher:
            gradient = as_tile(call.projections[1].buffer, len(hidden), vocab).view(student.operand_dtype)[:, :vocab]
        else:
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
            call.add_column_sums(gradient, result.bias_sum)
