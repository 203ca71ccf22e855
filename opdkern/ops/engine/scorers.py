"""What is computed from each row of logits, and its gradient. Both schedules run any of these."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from opdkern.kernels.interface import DIVERGENCE_STATS, SOFTMAX_STATS, Backend, Logits, SoftmaxGradient, Stat
from opdkern.kernels.portable import logit_values
from opdkern.ops.engine.problem import Spec

# The loss's gradient by some rows' outputs, or a function that finds it from those outputs.
Upstream = Tensor | Callable[[Tensor], Tensor]
# Tensors with a row for each token, from which a scorer writes any columns of the gradient.
Terms = tuple[Tensor, ...]


class Tiles(NamedTuple):
    student: Logits
    teacher: Logits | None = None
    tokens: Tensor | None = None
    teacher_ids: Tensor | None = None
    teacher_logprobs: Tensor | None = None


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
        return values_at(logits, ids, self.backend.sum_dtype)

    def _teacher_at_tokens(self, tiles: Tiles) -> Tensor | None:
        if tiles.tokens is None or tiles.teacher is None:
            return None
        return self._values_at(tiles.teacher, tiles.tokens[:, None])[:, 0]

    def _token_logprobs(
        self,
        tiles: Tiles,
        stats: Tensor,
        teacher_values: Tensor | None = None,
        teacher_normalizer: Tensor | None = None,
    ) -> list[Tensor]:
        """Each model's log-probs of any given tokens. The teacher's normaliser is [rows, 2]: peak and log of sum."""
        if tiles.tokens is None:
            return []
        ids = tiles.tokens[:, None]
        student = logprobs_at(self._values_at(tiles.student, ids), ids, stats)[:, 0]
        if teacher_values is None or teacher_normalizer is None:
            return [student]
        peak, log_sum = teacher_normalizer.unbind(1)
        return [student, (teacher_values - peak).clamp_(max=0) - log_sum]


def values_at(logits: Logits, ids: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return logit_values(logits._replace(raw=logits.raw.gather(1, ids)), dtype)


def logprobs_at(values: Tensor, ids: Tensor, stats: Tensor) -> Tensor:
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
        logprobs = logprobs_at(self._values_at(tiles.student, ids), ids, saved)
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

    def _scored(self, tiles: Tiles, stats: Tensor, upstream: Tensor | None, out: Tensor | None) -> Tensor:
        teacher_values = self._teacher_at_tokens(tiles)  # before the gradient may overwrite them
        self._run(tiles, stats, True, upstream, 0, out)
        normalizer = stats[:, Stat.TEACHER_PEAK : Stat.TEACHER_LOG_SUM + 1]
        at_tokens = self._token_logprobs(tiles, stats, teacher_values, normalizer)
        return torch.stack([stats[:, Stat.DIVERGENCE], stats[:, Stat.ENTROPY], *at_tokens], 1)

    def score(self, tiles: Tiles, saved: Tensor) -> Tensor:
        return self._scored(tiles, saved, None, None)

    def terms(self, saved: Tensor, upstream: Tensor) -> Terms:
        return saved, upstream[:, :1]

    def gradient(self, tiles: Tiles, terms: Terms, first_column: int, out: Tensor) -> None:
        self._run(tiles, terms[0], False, terms[1], first_column, out)

    def score_with_gradient(self, tiles: Tiles, saved: Tensor, upstream: Upstream, out: Tensor) -> Tensor:
        # One kernel, while each row is still in cache.
        assert isinstance(upstream, Tensor)
        return self._scored(tiles, saved, upstream[:, :1], out)
