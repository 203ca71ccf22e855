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
        self._sampler = draws.Sampler(call.backend, self._vocab, int(call.operands.seed), upstream[:, 0])
        self._student, self._teacher = call.projections
        workspace = Workspace(call.backend, call.spec, call.projections, result.head_store.nbytes)
        self._panels = workspace.plan_panels()
        self._chunk_rows = min(live.size, workspace.chunk_rows(gradient=True, at_least=draws.CHUNK_ROWS))
        self._gradient_buffer = call.reserve_tiles(call.projections, self._chunk_rows, self._vocab, gradient=True)
        self._slots_used = 0
        # For each live row: statistics of the whole student and of the sample, and what the outputs need besides.
        self._whole, self._stats = call.empty(live.size, SOFTMAX_STATS), call.empty(live.size, DIVERGENCE_STATS)
        self._shares, self._student_at_tokens, self._teacher_at_tokens = call.empty(3, live.size, 1)

    def run(self) -> None:
        self._result.head_slots.fill_(-1)
        for part in chunks(self._live.size, self._chunk_rows):
            index = self._live.positions(part)
            hidden, teacher_hidden = self._student.hidden_rows(index), self._teacher.hidden_rows(index)
            logits, tokens = self._student.whole_rows(hidden, self._panels), None
            self._backend.softmax_stats(logits, self._whole[part])
            if self._tokens is not None:
                tokens = self._tokens[index]
                self._student_at_tokens[part] = values_at(logits, tokens[:, None])
            for block in self._sampler.blocks(index, logits, self._whole[part], tokens):
                rows = slice(part.start + block.rows.start, part.start + block.rows.stop)
                self._score_block(rows, block, hidden[block.rows], teacher_hidden[block.rows])
        self._write_outputs()

    def _score_block(self, rows: slice, block: draws.Block, hidden: Tensor, teacher_hidden: Tensor) -> None:
        (_, logits, ids, chances), index, height = block, self._live.positions(rows), len(hidden)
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
        stats, upstream = self._stats[rows], self._upstream[index]
        self._backend.divergence(
            student, teacher, "reverse_kl", 0.5, stats, find_stats=True, upstream=upstream, out=out
        )
        if out is not gradient:
            write_gradient(out, kept, gradient)
        self._add_gradients(rows, hidden, ids, gradient)
        self._shares[rows] = len(ids) / self._vocab
        if self._tokens is not None:
            self._teacher_at_tokens[rows] = values_at(teacher, torch.searchsorted(ids, self._tokens[index])[:, None])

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

    def _write_outputs(self) -> None:
        whole, stats, index = self._whole, self._stats, self._live.positions(slice(0, self._live.size))
        # The kept probabilities, each over its chance, add up to 1 only on average. Dividing by that sum leaves a bias.
        log_total = (stats[:, Stat.PEAK] - whole[:, Stat.PEAK]) + (stats[:, Stat.LOG_SUM] - whole[:, Stat.LOG_SUM])
        normalizers = stats[:, Stat.TEACHER_PEAK] + stats[:, Stat.TEACHER_LOG_SUM] - log_total
        missed, corrections = self._audit(normalizers, biases=-stats[:, Stat.CENTRE] * log_total.expm1())
        outputs = [stats[:, Stat.DIVERGENCE] + corrections, whole[:, Stat.ENTROPY]]
        if self._tokens is not None:
            outputs.append(logprobs_at(self._student_at_tokens, self._tokens[index][:, None], whole)[:, 0])
            outputs.append(self._teacher_at_tokens[:, 0] - normalizers - missed)
        self._result.outputs[index] = torch.stack([*outputs, self._shares[:, 0]], 1)

    def _audit(self, normalizers: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
        """Unbiased corrections to the teacher's log-normalisers and the divergences, from a few exact normalisers.

        A sample misses the teacher's mass on tokens that the student finds rare. A pilot of rows is corrected for
        itself alone, and sets the size of a second draw, which stands for all the rest.
        """
        missed, factors = torch.zeros_like(normalizers), torch.zeros_like(normalizers)
        sampled = self._sampler.shuffled((self._shares < 1).nonzero()[:, 0])
        split = draws.PILOT_ROWS if len(sampled) > 2 * draws.PILOT_ROWS else len(sampled)
        pilot, rest = sampled[:split], sampled[split:]
        missed[pilot], factors[pilot] = self._exact_normalizers(pilot) - normalizers[pilot], 1
        if len(rest):
            mean_divergence = self._stats[rest, Stat.DIVERGENCE].mean().item()
            drawn = rest[: draws.audit_size((missed - biases)[pilot], mean_divergence, len(rest))]
            missed[drawn], factors[drawn] = self._exact_normalizers(drawn) - normalizers[drawn], len(rest) / len(drawn)
        return missed * factors, (missed - biases) * factors

    def _exact_normalizers(self, rows: Tensor) -> Tensor:
        index = rows if self._live.size == self._live.total else self._live.order[rows]
        stats = self._call.empty(len(rows), SOFTMAX_STATS)
        self._teacher.buffer = self._student.buffer  # whose pages are in memory already
        for part in chunks(len(rows), self._chunk_rows):
            logits = self._teacher.whole_rows(self._teacher.hidden_rows(index[part]), self._panels)
            self._backend.softmax_stats(logits, stats[part])
        return stats[:, Stat.PEAK] + stats[:, Stat.LOG_SUM]


def _divided(logits: Logits, log_chances: Tensor) -> Logits:
    """Logits whose exponentials are divided by the chances. In place, unless there is a cap."""
    if logits.cap:
        return Logits(logit_values(logits, torch.float32).sub_(log_chances))
    return logits._replace(raw=logits.raw.sub_(log_chances, alpha=1 / logits.scale))
