"""The single pass of `approximate=True`: reverse KL on a sample of the vocabulary. See docs/architecture.md."""

import torch
from torch import Tensor

from opdkern.kernels.interface import DIVERGENCE_STATS, SOFTMAX_STATS, Logits, Stat
from opdkern.kernels.portable import Portable, logit_values, write_gradient
from opdkern.ops.engine import draws
from opdkern.ops.engine.call import Call
from opdkern.ops.engine.results import Scored, head_sum
from opdkern.ops.engine.rows import LiveRows, chunks
from opdkern.ops.engine.scorers import logprobs_at, values_at
from opdkern.ops.engine.sources import as_tile, padded
from opdkern.ops.engine.workspace import Workspace


class SampledPass:
    """Fills a `Scored`. Its outputs are the divergence, the entropy, any tokens' log-probs, and the share kept."""

    def __init__(self, call: Call, live: LiveRows, tokens: Tensor | None, upstream: Tensor, result: Scored) -> None:
        assert isinstance(call.backend, Portable)
        assert call.operands.seed is not None
        self._call, self._backend, self._live, self._result = call, call.backend, live, result
        self._tokens, self._upstream, self._vocab = tokens, upstream, call.spec.vocab
        self._sampler = draws.Sampler(call.backend, self._vocab, int(call.operands.seed))
        self._student, self._teacher = call.projections
        workspace = Workspace(call.backend, call.spec, call.projections, result.head_store.nbytes)
        self._panels = workspace.plan_panels()
        self._chunk_rows = min(live.size, workspace.chunk_rows(gradient=True))
        self._gradient_buffer = call.reserve_tiles(call.projections, self._chunk_rows, self._vocab, gradient=True)
        self._slots_used = 0
        # For each token: the teacher's log-normaliser as the sample has it, and the bias of dividing by a sampled sum.
        self._teacher_normalizers, self._ratio_biases = call.empty(2, live.total)

    def run(self) -> None:
        self._result.head_slots.fill_(-1)
        for part in chunks(self._live.size, self._chunk_rows):
            hidden = self._student.hidden_rows(self._live.positions(part))
            logits = self._student.whole_rows(hidden, self._panels)
            for block in chunks(len(hidden), draws.BLOCK_ROWS):
                rows = slice(part.start + block.start, part.start + block.stop)
                self._score_block(rows, hidden[block], logits._replace(raw=logits.raw[block]))
        self._audit()

    def _score_block(self, rows: slice, hidden: Tensor, logits: Logits) -> None:
        index, height = self._live.positions(rows), len(hidden)
        tokens, upstream = None if self._tokens is None else self._tokens[index], self._upstream[index]
        whole, stats = self._call.empty(height, SOFTMAX_STATS), self._call.empty(height, DIVERGENCE_STATS)
        self._backend.softmax_stats(logits, whole)
        ids, chances = self._sampler.columns(logits, whole, upstream[:, 0], tokens)

        teacher_hidden = self._teacher.hidden_rows(index)
        if 2 * padded(len(ids)) > padded(self._vocab):
            ids, kept = torch.arange(self._vocab, device=ids.device), logits
            student, teacher = logits, self._teacher.whole_rows(teacher_hidden, self._panels)
        else:
            # At most half the columns are kept, so the teacher's buffer has room for both models'.
            kept = logits._replace(raw=as_tile(self._teacher.buffer[height * padded(len(ids)) :], height, len(ids)))
            self._backend.take_columns(logits.raw, ids, kept.raw)
            log_chances = chances.log_()
            student, teacher = (
                _divided(kept, log_chances),
                _divided(self._teacher.at_ids(teacher_hidden, ids), log_chances),
            )

        gradient = as_tile(self._gradient_buffer, height, len(ids))
        # Where a cap was applied before the chances, its slope is left to us.
        out = gradient if student.cap == kept.cap else torch.empty_like(student.raw)
        self._backend.divergence(
            student, teacher, "reverse_kl", 0.5, stats, find_stats=True, upstream=upstream, out=out
        )
        if out is not gradient:
            write_gradient(out, kept, gradient)
        self._add_gradients(rows, hidden, ids, gradient)

        # The kept probabilities, each over its chance, add up to 1 only on average.
        log_total = (stats[:, Stat.PEAK] - whole[:, Stat.PEAK]) + (stats[:, Stat.LOG_SUM] - whole[:, Stat.LOG_SUM])
        normalizers = stats[:, Stat.TEACHER_PEAK] + stats[:, Stat.TEACHER_LOG_SUM] - log_total
        self._teacher_normalizers[index] = normalizers
        self._ratio_biases[index] = -stats[:, Stat.CENTRE] * log_total.expm1()
        outputs = [stats[:, Stat.DIVERGENCE], whole[:, Stat.ENTROPY]]
        if tokens is not None:
            outputs.append(logprobs_at(values_at(logits, tokens[:, None]), tokens[:, None], whole)[:, 0])
            outputs.append(values_at(teacher, torch.searchsorted(ids, tokens)[:, None])[:, 0] - normalizers)
        self._result.outputs[index] = torch.stack([*outputs, torch.full_like(normalizers, len(ids) / self._vocab)], 1)

    def _add_gradients(self, rows: slice, hidden: Tensor, ids: Tensor, gradient: Tensor) -> None:
        needs, result = self._call.needs, self._result
        if needs.hidden:
            self._student.combine(gradient, ids, result.hidden_sum[rows])
        if needs.weight:
            # A row of the head gets a slot when it is first kept, so that the rest of the store is never touched.
            slots, sums = result.head_slots.index_select(0, ids), head_sum(result.head_store, self._call.spec)
            new = (slots < 0).nonzero()[:, 0]
            first, self._slots_used = self._slots_used, self._slots_used + len(new)
            result.head_slots[ids[new]] = slots[new] = torch.arange(first, self._slots_used, device=ids.device)
            sums[first : self._slots_used].zero_()
            self._backend.add_product_at(gradient.T, hidden, sums, slots)
        if needs.bias:
            column_sums = result.bias_sum.new_zeros(len(ids))
            self._call.add_column_sums(gradient, column_sums)
            result.bias_sum.index_add_(0, ids, column_sums)

    def _audit(self) -> None:
        """A sample misses the teacher's mass on tokens that the student finds rare. This adds it back, without bias.

        A pilot of rows is corrected for itself alone. It sets the size of a second draw, which stands for all the rest.
        """
        divergences, shares = self._result.outputs[:, 0], self._result.outputs[:, -1]
        sampled = self._sampler.shuffled(((shares > 0) & (shares < 1)).nonzero()[:, 0])
        pilot, rest = sampled[: draws.PILOT_ROWS], sampled[draws.PILOT_ROWS :]
        self._teacher.buffer = self._student.buffer  # whose pages are in memory already
        if len(rest) > draws.PILOT_ROWS:
            count = draws.audit_size(self._correct(pilot, 1), divergences[rest].mean().item(), len(rest))
            self._correct(rest[:count], len(rest) / count)
        elif len(sampled):
            self._correct(sampled, 1)

    def _correct(self, index: Tensor, factor: float) -> Tensor:
        """Finds these tokens' exact normalisers, and returns the corrections, which it adds `factor` times."""
        stats = self._call.empty(len(index), SOFTMAX_STATS)
        for part in chunks(len(index), self._chunk_rows):
            logits = self._teacher.whole_rows(self._teacher.hidden_rows(index[part]), self._panels)
            self._backend.softmax_stats(logits, stats[part])
        missed = stats[:, Stat.PEAK] + stats[:, Stat.LOG_SUM] - self._teacher_normalizers[index]
        corrections = missed - self._ratio_biases[index]
        self._result.outputs[index, 0] += factor * corrections
        if self._tokens is not None:
            self._result.outputs[index, -2] -= factor * missed
        return corrections


def _divided(logits: Logits, log_chances: Tensor) -> Logits:
    """Logits whose exponentials are divided by the chances. In place, unless there is a cap."""
    if logits.cap:
        return Logits(logit_values(logits, torch.float32).sub_(log_chances))
    return logits._replace(raw=logits.raw.sub_(log_chances, alpha=1 / logits.scale))
