"""The backward passes: finishing a single pass, and recomputing. Each gradient is summed wide and rounded once."""

from torch import Tensor

from opdkern.ops.engine.call import Call
from opdkern.ops.engine.problem import Needs, Operands, Spec
from opdkern.ops.engine.results import head_sum, keeps_logit_gradient
from opdkern.ops.engine.rows import LiveRows, chunks, spans
from opdkern.ops.engine.scorers import Terms, Tiles
from opdkern.ops.engine.sources import as_tile
from opdkern.ops.engine.workspace import Workspace

Gradients = tuple[Tensor, Tensor, Tensor]


def _blank_gradients(call: Call, live: LiveRows) -> Gradients:
    """Gradients of hidden, weight and bias that are zero wherever no pass will write. Unwanted ones are empty."""
    hidden, weight, bias = (
        call.empty(*operand.shape, dtype=operand.dtype) if needed and operand is not None else call.empty(0)
        for operand, needed in zip(call.operands[:3], call.needs, strict=True)
    )
    if live.size < live.total:
        hidden.zero_()
    for gradient in (weight, bias):
        gradient[call.spec.vocab if live.size else 0 :].zero_()
    return hidden, weight, bias


def _store_rows(out: Tensor, live: LiveRows, part: slice, values: Tensor) -> None:
    out.view(live.total, -1)[live.positions(part)] = values.to(out.dtype)


def finish(
    operands: Operands,
    spec: Spec,
    needs: Needs,
    live: LiveRows,
    hidden_sum: Tensor,
    head_store: Tensor,
    head_slots: Tensor,
    bias_sum: Tensor,
    factor: Tensor,
    last_use: bool,
) -> Gradients:
    """Scales what a single pass left by the loss's own gradient. Until their `last_use`, the sums stay intact."""
    call = Call(operands, spec, needs)
    hidden_gradient, weight_gradient, bias_gradient = gradients = _blank_gradients(call, live)
    if not live.size:
        return gradients
    step = Workspace(call.backend, spec, call.projections, head_store.nbytes).rounding_rows()
    if needs.hidden:
        for part in spans(live.size, step):
            _store_rows(hidden_gradient, live, part, hidden_sum[part] * factor)
    if needs.bias:
        bias_gradient[: spec.vocab] = bias_sum * factor
    if needs.weight and spec.sampled:
        call.backend.scale_rows(head_sum(head_store, spec), factor, weight_gradient[: spec.vocab], head_slots)
    elif needs.weight and keeps_logit_gradient(live.size, spec.vocab, head_store):
        gradient = as_tile(head_store, live.size, spec.vocab)
        hidden = call.projections[0].hidden_rows(live.positions(slice(0, live.size)))
        buffer = call.empty(min(step, spec.vocab), hidden.shape[1])
        for columns in spans(spec.vocab, step):
            weight_sum = buffer[: columns.stop - columns.start]
            call.backend.matmul(gradient[:, columns].T, hidden, weight_sum, add=False)
            call.backend.scale_rows(weight_sum, factor, weight_gradient[columns])
    elif needs.weight:
        weight_sum = head_sum(head_store, spec)
        for columns in spans(spec.vocab, step):
            call.backend.scale_rows(weight_sum[columns], factor, weight_gradient[columns])
            if last_use:
                call.backend.discard(weight_sum[: columns.stop])
    return gradients


def recompute(
    operands: Operands, spec: Spec, needs: Needs, live: LiveRows, saved: Tensor, upstream: Tensor
) -> Gradients:
    call = Call(operands, spec, needs)
    gradients = _blank_gradients(call, live)
    if live.size:
        everything = slice(0, live.size)
        terms = call.scorer.terms(saved[everything], upstream[live.positions(everything)].contiguous())
        if call.projections:
            _walk_vocabulary(call, live, terms, gradients)
        else:
            _write_logit_gradient(call, live, terms, gradients[0].view(live.total, -1))
    return gradients


def _rows_of(terms: Terms, part: slice) -> Terms:
    return tuple(term[part] for term in terms)


def _write_logit_gradient(call: Call, live: LiveRows, terms: Terms, out: Tensor) -> None:
    for part in chunks(live.size, Workspace(call.backend, call.spec, []).chunk_rows(gradient=True)):
        index = live.positions(part)
        tiles = call.given_tiles(index)
        raw = tiles.student.raw
        in_place = isinstance(index, slice) and raw.dtype == out.dtype
        gradient = out[index] if in_place else raw.new_empty(raw.shape)
        call.scorer.gradient(tiles, _rows_of(terms, part), 0, gradient)
        if not in_place:
            out[index] = gradient.to(out.dtype)


def _walk_vocabulary(call: Call, live: LiveRows, terms: Terms, gradients: Gradients) -> None:
    """Finishes each tile of the head's gradient before the next, so that no wide copy of the head exists."""
    backend, needs, student = call.backend, call.needs, call.projections[0]
    hidden_gradient, weight_gradient, bias_gradient = gradients
    projections = call.projections if call.scorer.gradient_reads_teacher else [student]
    height, width = Workspace(backend, call.spec, projections).tile_shape(live.size)
    gradient_buffer = call.reserve_tiles(projections, height, width, gradient=True)
    hidden_sum = call.empty(live.size if needs.hidden else 0, student.width)
    weight_buffer = call.empty(width if needs.weight else 0, student.width)

    for columns in spans(call.spec.vocab, width):
        weights = [projection.weight_rows(columns) for projection in projections]
        weight_sum, bias_sum = weight_buffer[: len(weights[0])], hidden_sum.new_zeros(len(weights[0]))
        for part in chunks(live.size, height):
            hiddens = [projection.hidden_rows(live.positions(part)) for projection in projections]
            logits = (model.tile(h, w, columns) for model, h, w in zip(projections, hiddens, weights, strict=True))
            gradient = as_tile(gradient_buffer, len(hiddens[0]), len(weights[0]))
            call.scorer.gradient(Tiles(*logits), _rows_of(terms, part), columns.start, gradient)  # type: ignore[arg-type]
            if needs.hidden:
                backend.matmul(gradient, weights[0], hidden_sum[part], add=columns.start > 0)
            if needs.weight:
                backend.matmul(gradient.T, hiddens[0], weight_sum, add=part.start > 0)
            if needs.bias:
                call.add_column_sums(gradient, bias_sum)
        if needs.weight:
            weight_gradient[columns] = weight_sum
        if needs.bias:
            bias_gradient[columns] = bias_sum
    if needs.hidden:
        for part in chunks(live.size, height):
            _store_rows(hidden_gradient, live, part, hidden_sum[part])
