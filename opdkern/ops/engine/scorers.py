"""What is computed from each row of logits, and its gradient. Both schedules run any of these."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from opdkern.kernels.interface import DIVERGENCE_STATS, SOFTMAX_STATS, Backend, Logits, SoftmaxGradient, Stat
from opdkern.kernels.portable import Pair, log_p_over_mixture, logit_values
from opdkern.ops.engine.problem import TOKENS, Spec

# The loss's gradient by some rows' outputs, or a function that finds it from those outputs.
Upstream = Tensor | Callable[[Tensor], Tensor]
# Tensors with a row for each token, from which a scorer writes any columns of the gradient.
Terms = tuple[Tensor, ...]


class Tiles(NamedTuple):
    student: Logits
    teacher: Logits | None = None
    tokens: Tensor | None = None


class Scorer(ABC):
    saved_width: int
    gradient_reads_teacher = False

    def __init__(self, backend: Backend, spec: Spec) -> None:
        self.backend, self.spec = backend, spec

    @abstractmethod
    def score(self, tiles: Tiles, saved: Tensor) -> Tensor:
        """Returns the rows' `spec.outputs`, and fills `saved` with all that their gradient needs."""

    @abstractmethod
    def terms(self, saved: Tensor, upstream: Tensor) -> Terms: ...

    def gradient(self, tiles: Tiles, terms: Terms, first_column: int, out: Tensor) -> None:
        self.backend.softmax_gradient(tiles.student, SoftmaxGradient(*terms), first_column, out)

    def score_with_gradient(self, tiles: Tiles, saved: Tensor, upstream: Upstream, out: Tensor) -> Tensor:
        outputs = self.score(tiles, saved)
        self.gradient(tiles, self.terms(saved, upstream(outputs) if callable(upstream) else upstream), 0, out)
        return outputs

    def _values_at(self, logits: Logits, ids: Tensor) -> Tensor:
        return logit_values(logits._replace(raw=logits.raw.gather(1, ids)), self.backend.sum_dtype)

    def _token_logprobs(self, tiles: Tiles, stats: Tensor, teacher_normalizer: Tensor) -> list[Tensor]:
        """Both models' log-probs of any given tokens. The teacher's normaliser is [rows, 2]: peak and log of sum."""
        if tiles.tokens is None or tiles.teacher is None:
            return []
        ids, (peak, log_sum) = tiles.tokens[:, None], teacher_normalizer.unbind(1)
        teacher = (self._values_at(tiles.teacher, ids)[:, 0] - peak).clamp_(max=0) - log_sum
        return [_logprobs(self._values_at(tiles.student, ids), ids, stats)[:, 0], teacher]


def _logprobs(values: Tensor, ids: Tensor, stats: Tensor) -> Tensor:
    # The kernel may round the peak's logit otherwise than torch does, so the peak is known by its id.
    gaps = (values - stats[:, Stat.PEAK, None]).clamp_(max=0)
    return gaps.masked_fill_(ids == stats[:, Stat.PEAK_INDEX, None], 0).sub_(stats[:, Stat.LOG_SUM, None])


class TokenScorer(Scorer):
    """The log-prob of one given token, and the entropy. Saves the statistics, the id and the log-prob."""

    saved_width = SOFTMAX_STATS + 2

    def score(self, tiles: Tiles, saved: Tensor) -> Tensor:
        assert tiles.tokens is not None
        ids = tiles.tokens[:, None]
        self.backend.softmax_stats(tiles.student, saved)
        logprobs = _logprobs(self._values_at(tiles.student, ids), ids, saved)
        saved[:, -2:-1], saved[:, -1:] = ids, logprobs
        return torch.cat([logprobs, saved[:, Stat.ENTROPY, None]], 1)

    def terms(self, saved: Tensor, upstream: Tensor) -> Terms:
        ids, logprobs, entropy = saved[:, -2:-1], saved[:, -1:], saved[:, Stat.ENTROPY, None]
        by_logprob, by_entropy = upstream[:, :1], upstream[:, 1:]
        coefficients = -torch.cat([by_logprob + by_entropy * entropy, by_entropy], 1)
        at_token = -by_logprob * logprobs.expm1() - by_entropy * (logprobs.exp() * (logprobs + entropy))
        return saved, coefficients, ids, at_token


class DivergenceScorer(Scorer):
    """A divergence over the whole vocabulary."""

    saved_width = DIVERGENCE_STATS
    gradient_reads_teacher = True

    def _run(
        self, tiles: Tiles, stats: Tensor, find_stats: bool, upstream: Tensor | None, first: int, out: Tensor | None
    ) -> None:
        assert tiles.teacher is not None
        pair = tiles.student, tiles.teacher, self.spec.kind, self.spec.beta
        self.backend.divergence(*pair, stats, find_stats=find_stats, upstream=upstream, first_column=first, out=out)

    def _outputs(self, tiles: Tiles, stats: Tensor) -> Tensor:
        at_tokens = self._token_logprobs(tiles, stats, stats[:, Stat.TEACHER_PEAK : Stat.TEACHER_LOG_SUM + 1])
        return torch.stack([stats[:, Stat.DIVERGENCE], stats[:, Stat.ENTROPY], *at_tokens], 1)

    def score(self, tiles: Tiles, saved: Tensor) -> Tensor:
        self._run(tiles, saved, True, None, 0, None)
        return self._outputs(tiles, saved)

    def terms(self, saved: Tensor, upstream: Tensor) -> Terms:
        return saved, upstream[:, :1]

    def gradient(self, tiles: Tiles, terms: Terms, first_column: int, out: Tensor) -> None:
        self._run(tiles, terms[0], False, terms[1], first_column, out)

    def score_with_gradient(self, tiles: Tiles, saved: Tensor, upstream: Upstream, out: Tensor) -> Tensor:
        # One kernel, while each row is still in cache.
        assert isinstance(upstream, Tensor)
        self._run(tiles, saved, True, upstream[:, :1], 0, out)
        return self._outputs(tiles, saved)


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


class TopKScorer(Scorer):
    """A divergence on the student's k likeliest tokens.

    Saves the statistics, then the gradient for an upstream of 1: the coefficient of p, the ids, and the values there.
    """

    def __init__(self, backend: Backend, spec: Spec) -> None:
        super().__init__(backend, spec)
        assert spec.top_k is not None
        self.k = spec.top_k
        self.saved_width = SOFTMAX_STATS + 1 + 2 * self.k

    def _parts(self, saved: Tensor) -> tuple[Tensor, ...]:
        return saved.split([SOFTMAX_STATS, 1, self.k, self.k], 1)

    def score(self, tiles: Tiles, saved: Tensor) -> Tensor:
        assert tiles.teacher is not None
        stats, constant, saved_ids, at_ids = self._parts(saved)
        teacher_stats = torch.empty_like(stats)
        self.backend.softmax_stats(tiles.student, stats)
        self.backend.softmax_stats(tiles.teacher, teacher_stats)
        ids = top_ids(tiles.student.raw, self.k)
        saved_ids.copy_(ids)
        values, teacher_values = self._values_at(tiles.student, ids), self._values_at(tiles.teacher, ids)
        pair = Pair(_logprobs(values, ids, stats), _logprobs(teacher_values, ids, teacher_stats))
        p, q = pair.student.exp(), pair.teacher.exp()

        if self.spec.renormalize:
            # The exact divergence over a vocabulary of k.
            small = Tiles(Logits(values), Logits(teacher_values))
            exact, exact_stats = DivergenceScorer(self.backend, self.spec), saved.new_empty(len(ids), DIVERGENCE_STATS)
            divergence = exact.score_with_gradient(small, exact_stats, torch.ones_like(constant), at_ids)[:, 0]
            constant.zero_()
        else:
            divergence, by_logprob = self._truncated(pair, p, q)
            # by_logprob - p * (its sum), with the peak's own term apart, since 1 - p may be tiny there.
            at_peak = ids == stats[:, Stat.PEAK_INDEX, None]
            total, others = by_logprob.sum(1, keepdim=True), by_logprob.masked_fill(at_peak, 0).sum(1, keepdim=True)
            at_ids.copy_(torch.where(at_peak, -by_logprob * pair.student.expm1() - p * others, by_logprob - p * total))
            constant.copy_(-total)
        at_tokens = self._token_logprobs(tiles, stats, teacher_stats[:, Stat.PEAK : Stat.LOG_SUM + 1])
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

    def terms(self, saved: Tensor, upstream: Tensor) -> Terms:
        stats, constant, ids, at_ids = self._parts(saved)
        factor = upstream[:, :1]
        return stats, torch.cat([constant * factor, torch.zeros_like(constant)], 1), ids, at_ids * factor


def scorer_for(backend: Backend, spec: Spec) -> Scorer:
    if spec.kind == TOKENS:
        return TokenScorer(backend, spec)
    return DivergenceScorer(backend, spec) if spec.top_k is None else TopKScorer(backend, spec)
