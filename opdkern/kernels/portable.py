"""The back end in plain torch, for any device and for fp64. It follows the same formulas as csrc/rows.cpp."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opdkern.kernels.interface import (
    GATHERED_ROWS,
    LOGIT_FLOOR,
    Backend,
    Logits,
    Rectification,
    SoftmaxGradient,
    Stat,
    advantage_stats,
)

# Row functions work on part of a tile at a time, which bounds their dozen temporaries. On a CPU that is what stays in
# cache. Elsewhere each operation is a launch, so it is a fixed share of the tile.
_BLOCK_LOGITS = 1 << 17
_DEVICE_BLOCKS = 12


def logit_values(logits: Logits, dtype: torch.dtype) -> Tensor:
    values = logits.raw.to(dtype) * logits.scale
    if logits.cap:
        values = values.div_(logits.cap).tanh_().mul_(logits.cap)
    return values.clamp_(min=LOGIT_FLOOR)


def regulate(advantages: Tensor, regulation: str | None, low: float, high: float) -> Tensor:
    if regulation == "clip":
        return advantages.clamp(low, high)
    if regulation == "log_scale":
        return advantages.sign() * advantages.abs().log1p()
    return advantages


def _excess(p: Tensor, q: Tensor, r: Tensor) -> Tensor:
    """`p log(p / q) - p + q`, given `r = log(p / q)`. It sums to the KL, and is never negative."""
    # The series is exact to the type's precision below these sizes, and the direct form nearly so above them.
    small = r.abs() < (0.01 if r.dtype == torch.float64 else 0.25)
    series = r * r * (1 / 2 - r * (1 / 6 - r * (1 / 24 - r * (1 / 120 - r / 720))))
    return torch.where(small, p * series, p * r - p + q)


def log_p_over_mixture(r: Tensor, beta: float) -> Tensor:
    """`log(p / (beta q + (1 - beta) p))`, given `r = log(p / q)`."""
    change = beta * torch.expm1(-r)
    return -torch.where(change > -0.5, change.log1p(), (1 - beta + beta * torch.exp(-r)).log())


class Pair(NamedTuple):
    """Both models' log-probs of the same tokens."""

    student: Tensor
    teacher: Tensor

    def bounded_log_ratio(self) -> Tensor:
        # Past the bound one model has no say in the mixture.
        return (self.student - self.teacher).clamp_(-80, 80)

    def divergence_terms(self, kind: str, beta: float) -> Tensor:
        p, q = self.student.exp(), self.teacher.exp()
        if kind == "reverse_kl":
            return _excess(p, q, self.student - self.teacher)
        if kind == "forward_kl":
            return _excess(q, p, self.teacher - self.student)
        r = self.bounded_log_ratio()
        m, score = beta * q + (1 - beta) * p, log_p_over_mixture(r, beta)
        return (1 - beta) * _excess(p, m, score) + beta * _excess(q, m, score - r)


def _blocks(logits: Logits) -> Iterator[slice]:
    rows, columns = logits.raw.shape
    step = max(1, _BLOCK_LOGITS // columns, 0 if logits.raw.is_cpu else rows // _DEVICE_BLOCKS)
    return (slice(start, start + step) for start in range(0, rows, step))


def _rows(logits: Logits, block: slice) -> Logits:
    return logits._replace(raw=logits.raw[block])


def _column(stats: Tensor, stat: Stat) -> Tensor:
    return stats[:, stat : stat + 1]


def _normaliser(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    peak, index = values.max(-1, keepdim=True)
    others = (values - peak).exp_().scatter_(1, index, peak - peak)  # an infinite peak leaves a NaN
    return index, peak, others.sum(-1, keepdim=True).log1p_()


def _fill_softmax_stats(values: Tensor, stats: Tensor) -> None:
    index, peak, log_sum = _normaliser(values)
    logprobs = (values - peak).sub_(log_sum)
    entropy = -(logprobs.exp() * logprobs).sum(-1, keepdim=True)
    stats[:, : Stat.ENTROPY + 1] = torch.cat([index.to(stats.dtype), peak, log_sum, entropy], 1)


def _put(tile: Tensor, first_column: int, ids: Tensor, values: Tensor) -> Tensor:
    """Writes `values` at those of the vocabulary's `ids` that the tile holds."""
    columns = ids.long() - first_column
    held = (columns >= 0) & (columns < tile.shape[1])
    tile[held.nonzero()[:, 0], columns[held]] = values[held]
    return tile


def write_gradient(gradient: Tensor, logits: Logits, out: Tensor) -> None:
    if logits.cap:
        gradient /= (logits.raw.to(gradient.dtype) * (logits.scale / logits.cap)).cosh_().square_()
    out.copy_(gradient.mul_(logits.scale))


def _logprobs(values: Tensor, teacher_values: Tensor, stats: Tensor) -> Pair:
    return Pair(
        (values - _column(stats, Stat.PEAK)).sub_(_column(stats, Stat.LOG_SUM)),
        (teacher_values - _column(stats, Stat.TEACHER_PEAK)).sub_(_column(stats, Stat.TEACHER_LOG_SUM)),
    )


def _pivoted_score(values: Tensor, teacher_values: Tensor, stats: Tensor, kind: str, beta: float) -> Tensor:
    """The reverse KL's or the JSD's gradient is p * (score - its mean under p). This is the score less the peak's."""

    def score(student: Tensor, teacher: Tensor) -> Tensor:
        if kind == "reverse_kl":
            return student - teacher
        return (1 - beta) * log_p_over_mixture(_logprobs(student, teacher, stats).bounded_log_ratio(), beta)

    return score(values, teacher_values) - score(_column(stats, Stat.PEAK), _column(stats, Stat.TEACHER_AT_PEAK))


def _fill_divergence_stats(values: Tensor, teacher_values: Tensor, stats: Tensor, kind: str, beta: float) -> None:
    _fill_softmax_stats(values, stats)
    _, peak, log_sum = _normaliser(teacher_values)
    at_peak = teacher_values.gather(1, _column(stats, Stat.PEAK_INDEX).long())
    stats[:, Stat.TEACHER_PEAK : Stat.CENTRE] = torch.cat([peak, log_sum, at_peak], 1)
    pair = _logprobs(values, teacher_values, stats)
    stats[:, Stat.DIVERGENCE] = pair.divergence_terms(kind, beta).sum(-1)
    if kind == "forward_kl":
        stats[:, Stat.CENTRE] = 0
    else:
        stats[:, Stat.CENTRE] = (pair.student.exp() * _pivoted_score(values, teacher_values, stats, kind, beta)).sum(-1)


def _divergence_gradient(values: Tensor, teacher_values: Tensor, stats: Tensor, kind: str, beta: float) -> Tensor:
    pair = _logprobs(values, teacher_values, stats)
    if kind == "forward_kl":
        r = pair.student - pair.teacher
        return -r.sign() * torch.maximum(*pair).exp_() * torch.expm1(-r.abs())
    return pair.student.exp() * (
        _pivoted_score(values, teacher_values, stats, kind, beta) - _column(stats, Stat.CENTRE)
    )


class Portable(Backend):
    name = "portable"
    scratch_tiles = 1
    tile_dtypes: tuple[torch.dtype, ...] = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

    def __init__(self, sum_dtype: torch.dtype = torch.float32) -> None:
        self.sum_dtype = sum_dtype

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self.sum_dtype

    def chunk_rows(self) -> tuple[int, int]:
        fewest = min(512, max(96, 24 * torch.get_num_threads()))
        return fewest, 3 * fewest

    def walk_bytes(self) -> int:
        return min(256, max(24, 4 * torch.get_num_threads())) << 20

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, *, add: bool) -> None:
        # Autocast leaves in-place products alone.
        out.addmm_(a, b, beta=int(add))

    def add_product_at(self, a: Tensor, b: Tensor, out: Tensor, ids: Tensor) -> None:
        """`out[ids] += a @ b`, for distinct ids."""
        for rows, part in zip(a.split(GATHERED_ROWS), ids.split(GATHERED_ROWS), strict=True):
            product = out.new_empty(len(part), out.shape[1])
            self.matmul(rows, b, product, add=False)
            out.index_add_(0, part, product)

    def draw_columns(self, norms: Tensor, uniforms: Tensor, threshold: float, least: float) -> tuple[Tensor, Tensor]:
        """The ids whose chance, `norm / threshold` kept within [least, 1], beats their uniform; and those chances."""
        chances = (norms / threshold).clamp_(least, 1)
        ids = (~(uniforms >= chances)).nonzero()[:, 0]  # a NaN keeps its column, and so reaches the loss
        return ids, chances[ids]

    def take_columns(self, tile: Tensor, ids: Tensor, out: Tensor) -> None:
        torch.gather(tile, 1, ids.expand(len(tile), -1), out=out)

    def column_norms(self, logits: Logits, offsets: Tensor) -> Tensor:
        """The norm of each column of `exp(logits - offsets[:, None])`."""
        squares = logits.raw.new_zeros(logits.raw.shape[1])
        for block in _blocks(logits):
            squares += (
                logit_values(_rows(logits, block), self.sum_dtype).sub_(offsets[block, None]).mul_(2).exp_().sum(0)
            )
        return squares.sqrt_()

    def softmax_stats(self, logits: Logits, stats: Tensor) -> None:
        for block in _blocks(logits):
            _fill_softmax_stats(logit_values(_rows(logits, block), self.sum_dtype), stats[block])

    def softmax_gradient(self, logits: Logits, gradient: SoftmaxGradient, first_column: int, out: Tensor) -> None:
        for block in _blocks(logits):
            stats, coefficients, ids, id_values = (part[block] for part in gradient)
            values, peak = logit_values(_rows(logits, block), self.sum_dtype), _column(stats, Stat.PEAK)
            _put(values, first_column, _column(stats, Stat.PEAK_INDEX), peak)
            logprobs = values.sub_(peak).sub_(_column(stats, Stat.LOG_SUM))
            dense = logprobs.exp() * (coefficients[:, :1] + coefficients[:, 1:] * logprobs)
            write_gradient(_put(dense, first_column, ids, id_values), _rows(logits, block), out[block])

    def divergence(
        self,
        student: Logits,
        teacher: Logits,
        kind: str,
        beta: float,
        stats: Tensor,
        *,
        find_stats: bool,
        upstream: Tensor | None = None,
        first_column: int = 0,
        out: Tensor | None = None,
    ) -> None:
        for block in _blocks(student):
            values, teacher_values = (logit_values(_rows(tile, block), self.sum_dtype) for tile in (student, teacher))
            if find_stats:
                _fill_divergence_stats(values, teacher_values, stats[block], kind, beta)
            if out is not None and upstream is not None:
                peak_index = _column(stats[block], Stat.PEAK_INDEX)
                _put(values, first_column, peak_index, _column(stats[block], Stat.PEAK))
                _put(teacher_values, first_column, peak_index, _column(stats[block], Stat.TEACHER_AT_PEAK))
                gradient = _divergence_gradient(values, teacher_values, stats[block], kind, beta)
                write_gradient(gradient.mul_(upstream[block]), _rows(student, block), out[block])

    def advantages(
        self,
        logprobs: Tensor,
        teacher_logprobs: Tensor,
        mask: Tensor | None,
        regulation: str | None,
        low: float,
        high: float,
        with_stats: bool,
    ) -> list[Tensor]:
        scored = torch.ones_like(logprobs, dtype=torch.bool) if mask is None else mask
        raw = torch.where(scored, teacher_logprobs - logprobs, 0)
        regulated = regulate(raw, regulation, low, high)
        if not with_stats:
            return [regulated]
        clipped = ((raw < low) | (raw > high)) & (regulation == "clip")
        sums = [terms.sum(-1, dtype=raw.dtype) for terms in (raw, regulated, clipped, scored)]
        return [regulated, *advantage_stats(torch.stack(sums, -1))]

    def rectify(self, inputs: Rectification, mixture: bool) -> Tensor:
        first_token, tokens, logprobs, teacher, cross, weights, alpha = inputs
        turn = torch.repeat_interleave(first_token.diff(), output_size=len(logprobs))
        weights, alpha = weights.T[:, turn], alpha[turn]
        cross = torch.where(weights != 0, cross, 0)
        aligned = (cross + weights.log()).logsumexp(0) if mixture else (cross * weights).sum(0)
        gaps = torch.where(alpha != 0, teacher.lerp(aligned, alpha), teacher) - logprobs
        return torch.where(torch.arange(len(turn), device=turn.device) < (first_token[:-1] + tokens)[turn], gaps, 0)
