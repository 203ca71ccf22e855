"""Divergences on k tokens of each row: the student's likeliest, or those that a teacher has listed."""

import math

import torch
from torch import Tensor

from opdkern.kernels.interface import DIVERGENCE_STATS, LOGIT_FLOOR, SOFTMAX_STATS, Backend, Logits, Stat
from opdkern.kernels.portable import Pair, log_p_over_mixture
from opdkern.ops.engine.problem import Spec
from opdkern.ops.engine.scorers import DivergenceScorer, Scorer, Terms, Tiles, logprobs_at


def top_ids(raw: Tensor, k: int, group: int = 16) -> Tensor:
    """The ids of each row's k largest entries, in no order."""
    rows, width = raw.shape
    groups = width // group
    if groups < 4 * k:
        return raw.topk(k, sorted=False).indices
    # The k largest lie in the k groups with the largest maxima, and maxima are far cheaper than a selection.
    maxima = raw[:, : groups * group].unflatten(1, (group, groups)).amax(1)
    members = torch.arange(0, groups * group, groups, device=raw.device)[:, None]
    candidates = (maxima.topk(k, sorted=False).indices[:, None] + members).flatten(1)
    leftover = torch.arange(groups * group, width, device=raw.device).expand(rows, -1)
    candidates = torch.cat([candidates, leftover], 1)
    return candidates.gather(1, raw.gather(1, candidates).topk(k, sorted=False).indices)


class _AtIds(Scorer):
    """Saves the statistics, then the gradient for an upstream of 1: the coefficient of p, the ids, the values there."""

    def __init__(self, backend: Backend, spec: Spec) -> None:
        super().__init__(backend, spec)
        assert spec.top_k is not None
        self.k = spec.top_k
        self.saved_width = SOFTMAX_STATS + 1 + 2 * self.k

    def _parts(self, saved: Tensor) -> tuple[Tensor, ...]:
        return saved.split([SOFTMAX_STATS, 1, self.k, self.k], 1)

    def _exact(self, values: Tensor, teacher_values: Tensor) -> tuple[Tensor, Tensor]:
        """The divergence over a small vocabulary with these logits, and its gradient by the student's."""
        tiles, gradient = Tiles(Logits(values), Logits(teacher_values)), torch.empty_like(values)
        stats, ones = values.new_empty(len(values), DIVERGENCE_STATS), values.new_ones(len(values), 1)
        return DivergenceScorer(self.backend, self.spec).score_with_gradient(tiles, stats, ones, gradient)[
            :, 0
        ], gradient

    def _save_gradient(self, saved: Tensor, logprobs: Tensor, by_logprob: Tensor) -> None:
        """From the derivative by the student's log-probs at the saved ids."""
        stats, constant, ids, at_ids = self._parts(saved)
        # by_logprob - p * (its sum), with the peak's own term apart, since 1 - p may be tiny there.
        p, at_peak = logprobs.exp(), ids == stats[:, Stat.PEAK_INDEX, None]
        total, others = by_logprob.sum(1, keepdim=True), by_logprob.masked_fill(at_peak, 0).sum(1, keepdim=True)
        at_ids.copy_(torch.where(at_peak, -by_logprob * logprobs.expm1() - p * others, by_logprob - p * total))
        constant.copy_(-total)

    def terms(self, saved: Tensor, upstream: Tensor) -> Terms:
        stats, constant, ids, at_ids = self._parts(saved)
        factor = upstream[:, :1]
        return stats, torch.cat([constant * factor, torch.zeros_like(constant)], 1), ids, at_ids * factor


class StudentTopK(_AtIds):
    """A divergence on the student's k likeliest tokens."""

    def score(self, tiles: Tiles, saved: Tensor) -> Tensor:
        assert tiles.teacher is not None
        stats, constant, saved_ids, at_ids = self._parts(saved)
        teacher_stats = torch.empty_like(stats)
        self.backend.softmax_stats(tiles.student, stats)
        self.backend.softmax_stats(tiles.teacher, teacher_stats)
        ids = top_ids(tiles.student.raw, self.k)
        saved_ids.copy_(ids)
        values, teacher_values = self._values_at(tiles.student, ids), self._values_at(tiles.teacher, ids)
        pair = Pair(logprobs_at(values, ids, stats), logprobs_at(teacher_values, ids, teacher_stats))
        p, q = pair.student.exp(), pair.teacher.exp()

        if self.spec.renormalize:
            divergence, at_ids[:] = self._exact(values, teacher_values)
            constant.zero_()
        else:
            divergence, by_logprob = self._truncated(pair, p, q)
            self._save_gradient(saved, pair.student, by_logprob)
        normalizer = teacher_stats[:, Stat.PEAK : Stat.LOG_SUM + 1]
        at_tokens = self._token_logprobs(tiles, stats, self._teacher_at_tokens(tiles), normalizer)
        return torch.stack([divergence, stats[:, Stat.ENTROPY], p.sum(1), q.sum(1), *at_tokens], 1)

    def _truncated(self, pair: Pair, p: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        """The divergence's sum over the ids, and its derivative by the student's log-probs."""
        r, beta = pair.student - pair.teacher, self.spec.beta
        if self.spec.kind == "reverse_kl":
            return (p * r).sum(1), p * (r + 1)
        if self.spec.kind == "forward_kl":
            return -(q * r).sum(1), -q
        by_logprob = (1 - beta) * p * log_p_over_mixture(pair.bounded_log_ratio(), beta)
        return pair.divergence_terms("jsd", beta).sum(1), by_logprob


class TeacherTopK(_AtIds):
    """A divergence from a teacher of which only k log-probs are known."""

    def score(self, tiles: Tiles, saved: Tensor) -> Tensor:
        assert tiles.teacher_ids is not None
        assert tiles.teacher_logprobs is not None
        stats, _, saved_ids, _ = self._parts(saved)
        ids, teacher = tiles.teacher_ids, tiles.teacher_logprobs.to(saved.dtype).clamp(LOGIT_FLOOR, 0)
        saved_ids.copy_(ids)
        self.backend.softmax_stats(tiles.student, stats)
        values = self._values_at(tiles.student, ids)
        logprobs = logprobs_at(values, ids, stats)
        others = [stats[:, Stat.ENTROPY].clone(), logprobs.exp().sum(1), teacher.exp().sum(1)]
        others += self._token_logprobs(tiles, stats)
        if self.spec.tail == "cut":
            return torch.stack([self._cut(logprobs, teacher, saved), *others], 1)
        return torch.stack([self._with_bucket(tiles.student, ids, values, teacher, saved), *others], 1)

    def _cut(self, logprobs: Tensor, teacher: Tensor, saved: Tensor) -> Tensor:
        floor = LOGIT_FLOOR if self.spec.logprob_floor is None else self.spec.logprob_floor
        teacher = teacher.clamp(min=floor)
        q = teacher.exp()
        raw = (q * (teacher - logprobs.clamp(min=floor))).sum(1)
        divergence = raw.clamp(0, self.spec.max_loss)
        self._save_gradient(saved, logprobs, -q * ((logprobs >= floor) & (divergence == raw)[:, None]))
        return divergence

    def _with_bucket(self, student: Logits, ids: Tensor, values: Tensor, teacher: Tensor, saved: Tensor) -> Tensor:
        """The other tokens share the bucket's gradient by a softmax of their own, so its statistics are saved."""
        stats, constant, _, at_ids = self._parts(saved)
        if self.k == self.spec.vocab:
            divergence, at_ids[:] = self._exact(values, teacher)
            constant.zero_()
            return divergence
        # Summed directly, since 1 less the listed mass would cancel.
        listed = student.raw.gather(1, ids)
        student.raw.scatter_(1, ids, -torch.inf)
        self.backend.softmax_stats(student, stats)
        student.raw.scatter_(1, ids, listed)
        peak, log_sum = stats[:, Stat.PEAK, None], stats[:, Stat.LOG_SUM, None]
        if student.cap:
            # A capped minus infinity still has mass, though no more than any real entry.
            log_sum += (-self.k * (-student.cap - peak - log_sum).exp()).log1p()
        pooled = torch.cat([values, peak + log_sum], 1), torch.cat([teacher, _log_remainder(teacher)], 1)
        divergence, gradient = self._exact(*pooled)
        at_ids[:], constant[:] = gradient[:, :-1], gradient[:, -1:]
        return divergence


def _log_remainder(logprobs: Tensor) -> Tensor:
    """The log of the mass that these leave. Where their rounding hides it, it is taken to be the least one's."""
    top, index = logprobs.max(1, keepdim=True)
    missing, eps = -top.expm1(), torch.finfo(logprobs.dtype).eps
    remainder = missing - logprobs.exp().scatter_(1, index, 0).sum(1, keepdim=True)
    hidden_by_rounding = logprobs.amin(1, keepdim=True).clamp_(max=math.log(eps))
    return torch.where(remainder > eps * missing, remainder.log(), hidden_by_rounding)
