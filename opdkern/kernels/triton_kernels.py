"""The Triton kernels, one program to a row. They follow the same formulas as csrc/rows.cpp."""

import triton
import triton.language as tl

from opdkern.kernels.interface import KINDS, REGULATIONS, Stat
from opdkern.kernels.triton_math import (
    FLOOR,
    SMALL,
    absorb,
    absorb_moment,
    clamp,
    excess,
    exp_remainder,
    expm1,
    from_lane,
    load_logits,
    log,
    merge_lanes,
    merge_moments,
)

PEAK_INDEX, PEAK, LOG_SUM, ENTROPY, TEACHER_PEAK, TEACHER_LOG_SUM, TEACHER_AT_PEAK, CENTRE, DIVERGENCE = (
    tl.constexpr(int(stat)) for stat in Stat
)
REVERSE_KL, FORWARD_KL, JSD = (tl.constexpr(number) for number in range(len(KINDS)))
CLIP, LOG_SCALE = (tl.constexpr(REGULATIONS.index(name)) for name in ("clip", "log_scale"))


@triton.jit
def _scan(
    student: tl.tuple,
    teacher: tl.tuple,
    stats: tl.tensor,
    width: tl.tensor,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    HAS_TEACHER: tl.constexpr,
    REVERSE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One read of a row for the normalisers, the entropy and the reverse KL's centre."""
    lanes = tl.arange(0, BLOCK)
    zeros = tl.zeros([BLOCK], tl.float32)
    peaks, rests, moments, peak_columns = zeros + FLOOR, zeros, zeros, lanes
    teacher_peaks, teacher_rests, teacher_at_peaks, scores = zeros + FLOOR, zeros, zeros + FLOOR, zeros
    for start in range(0, width, BLOCK):
        columns = start + lanes
        z, _slope = load_logits(student, columns, columns < width, CAPPED)
        new_peaks, new_rests, higher, lesser = absorb(peaks, rests, z)
        moments = absorb_moment(moments, z - peaks, rests, higher, lesser)
        peak_columns = tl.where(higher, columns, peak_columns)
        if HAS_TEACHER:
            teacher_z, _teacher_slope = load_logits(teacher, columns, columns < width, TEACHER_CAPPED)
            teacher_peaks, teacher_rests, _higher, _lesser = absorb(teacher_peaks, teacher_rests, teacher_z)
            if REVERSE:
                scores = absorb_moment(scores, (z - teacher_z) - (peaks - teacher_at_peaks), rests, higher, lesser)
            teacher_at_peaks = tl.where(higher, teacher_z, teacher_at_peaks)
        peaks, rests = new_peaks, new_rests

    peak, log_sum, winner, shares = merge_lanes(peaks, rests)
    tl.store(stats + PEAK_INDEX, from_lane(peak_columns, winner).to(tl.float32))
    tl.store(stats + PEAK, peak)
    tl.store(stats + LOG_SUM, log_sum)
    tl.store(stats + ENTROPY, log_sum - merge_moments(moments, peaks - peak, rests, shares))
    if HAS_TEACHER:
        teacher_peak, teacher_log_sum, _winner, _shares = merge_lanes(teacher_peaks, teacher_rests)
        teacher_at_peak = from_lane(teacher_at_peaks, winner)
        gaps = (peaks - teacher_at_peaks) - (peak - teacher_at_peak)
        tl.store(stats + TEACHER_PEAK, teacher_peak)
        tl.store(stats + TEACHER_LOG_SUM, teacher_log_sum)
        tl.store(stats + TEACHER_AT_PEAK, teacher_at_peak)
        tl.store(stats + CENTRE, merge_moments(scores, gaps, rests, shares) if REVERSE else 0.0)


@triton.jit
def softmax_stats_kernel(
    raw: tl.tensor,
    raw_stride: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    stats: tl.tensor,
    stats_stride: tl.tensor,
    width: tl.tensor,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    student = (raw + row * raw_stride, scale, cap)
    _scan(student, student, stats + row * stats_stride, width, CAPPED, False, False, False, BLOCK)


@triton.jit
def softmax_gradient_kernel(
    raw: tl.tensor,
    raw_stride: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    stats: tl.tensor,
    stats_stride: tl.tensor,
    coefficients: tl.tensor,
    coefficients_stride: tl.tensor,
    ids: tl.tensor,
    ids_stride: tl.tensor,
    values: tl.tensor,
    values_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    first_column: tl.tensor,
    id_count: tl.tensor,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    ID_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    student = (raw + row * raw_stride, scale, cap)
    stats += row * stats_stride
    coefficients += row * coefficients_stride
    out += row * out_stride
    peak_column = tl.load(stats + PEAK_INDEX).to(tl.int32) - first_column
    peak, log_sum = tl.load(stats + PEAK), tl.load(stats + LOG_SUM)
    constant, linear = tl.load(coefficients), tl.load(coefficients + 1)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z, slope = load_logits(student, columns, columns < width, CAPPED)
        logprobs = tl.where(columns == peak_column, 0.0, z - peak) - log_sum
        tl.store(out + columns, tl.exp(logprobs) * (constant + linear * logprobs) * slope, mask=columns < width)

    # Other threads wrote the entries that the ids replace.
    tl.debug_barrier()
    for first_slot in range(0, id_count, ID_BLOCK):
        slots = first_slot + tl.arange(0, ID_BLOCK)
        id_columns = tl.load(ids + row * ids_stride + slots, mask=slots < id_count, other=-1.0).to(tl.int32)
        id_columns -= first_column
        held = (id_columns >= 0) & (id_columns < width)
        _z, id_slope = load_logits(student, id_columns, held, CAPPED)
        tl.store(out + id_columns, tl.load(values + row * values_stride + slots, mask=held) * id_slope, mask=held)


@triton.jit
def _terms(
    z: tl.tensor, teacher_z: tl.tensor, normalisers: tl.tuple, mixture: tl.tuple, KIND: tl.constexpr
) -> tl.tuple:
    """p, the divergence's terms and the score.

    The gradient is the score itself for the forward KL, and otherwise p * (score - its mean under p).
    """
    peak, log_sum, teacher_peak, teacher_log_sum = normalisers
    logp, logq = (z - peak) - log_sum, (teacher_z - teacher_peak) - teacher_log_sum
    p, q, r = tl.exp(logp), tl.exp(logq), logp - logq
    if KIND == REVERSE_KL:
        terms, score = excess(p, q, r), z - teacher_z
    elif KIND == FORWARD_KL:
        terms, score = excess(q, p, -r), tl.where(tl.abs(r) < SMALL, q * (r + exp_remainder(r)), p - q)
    else:
        beta, one_minus_beta = mixture
        r = clamp(r, -80.0, 80.0)
        ratio, m = tl.exp(-r), beta * q + one_minus_beta * p
        log_p_over_m = -log(one_minus_beta + beta * ratio, beta * expm1(-r, ratio))
        terms = one_minus_beta * excess(p, m, log_p_over_m) + beta * excess(q, m, log_p_over_m - r)
        score = one_minus_beta * log_p_over_m
    return p, terms, score


@triton.jit
def _sweep(
    student: tl.tuple,
    teacher: tl.tuple,
    mixture: tl.tuple,
    stats: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    first_column: tl.tensor,
    KIND: tl.constexpr,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    SUM: tl.constexpr,
    WRITE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One read of a row whose normalisers are known, to sum the divergence, write its gradient, or both."""
    # One thread stored the statistics, and all read them.
    tl.debug_barrier()
    peak, teacher_at_peak = tl.load(stats + PEAK), tl.load(stats + TEACHER_AT_PEAK)
    normalisers = (peak, tl.load(stats + LOG_SUM), tl.load(stats + TEACHER_PEAK), tl.load(stats + TEACHER_LOG_SUM))
    peak_column = tl.load(stats + PEAK_INDEX).to(tl.int32) - first_column
    _p, _peak_terms, pivot = _terms(peak, teacher_at_peak, normalisers, mixture, KIND)
    if WRITE:
        centre, factor = tl.load(stats + CENTRE), tl.load(upstream)
    totals, centres = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        held, at_peak = columns < width, columns == peak_column
        z, slope = load_logits(student, columns, held, CAPPED)
        teacher_z, _teacher_slope = load_logits(teacher, columns, held, TEACHER_CAPPED)
        z, teacher_z = tl.where(at_peak, peak, z), tl.where(at_peak, teacher_at_peak, teacher_z)
        p, terms, score = _terms(z, teacher_z, normalisers, mixture, KIND)
        if SUM:
            totals += terms
            centres += p * (score - pivot)
        if WRITE:
            gradient = score if KIND == FORWARD_KL else p * ((score - pivot) - centre)
            tl.store(out + columns, gradient * factor * slope, mask=held)
    if SUM:
        tl.store(stats + DIVERGENCE, tl.sum(totals, 0))
        if KIND == JSD:
            tl.store(stats + CENTRE, tl.sum(centres, 0))


@triton.jit
def divergence_kernel(
    raw: tl.tensor,
    raw_stride: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    teacher_raw: tl.tensor,
    teacher_stride: tl.tensor,
    teacher_scale: tl.tensor,
    teacher_cap: tl.tensor,
    stats: tl.tensor,
    stats_stride: tl.tensor,
    upstream: tl.tensor,
    upstream_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    first_column: tl.tensor,
    beta: tl.tensor,
    one_minus_beta: tl.tensor,
    KIND: tl.constexpr,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    FIND_STATS: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    student = (raw + row * raw_stride, scale, cap)
    teacher = (teacher_raw + row * teacher_stride, teacher_scale, teacher_cap)
    mixture = (beta, one_minus_beta)
    stats += row * stats_stride
    upstream += row * upstream_stride
    out += row * out_stride
    if FIND_STATS:
        _scan(student, teacher, stats, width, CAPPED, TEACHER_CAPPED, True, KIND == REVERSE_KL, BLOCK)
    # A KL's value and gradient share one more read. The JSD's gradient has to wait for its centre.
    APART: tl.constexpr = FIND_STATS and GRADIENT and KIND == JSD
    _sweep(
        student, teacher, mixture, stats, upstream, out, width, first_column,
        KIND, CAPPED, TEACHER_CAPPED, FIND_STATS, GRADIENT and not APART, BLOCK,
    )  # fmt: skip
    if APART:
        _sweep(
            student, teacher, mixture, stats, upstream, out, width, first_column,
            KIND, CAPPED, TEACHER_CAPPED, False, True, BLOCK,
        )  # fmt: skip


@triton.jit
def scale_rows_kernel(
    source: tl.tensor,
    source_stride: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(source + row * source_stride + columns, mask=columns < width)
        tl.store(out + row * out_stride + columns, values * tl.load(factor), mask=columns < width)


@triton.jit
def advantages_kernel(
    logprobs: tl.tensor,
    teacher_logprobs: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    length: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    REGULATION: tl.constexpr,
    MASKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    task = tl.program_id(0).to(tl.int64)
    segments = tl.cdiv(length, BLOCK)
    positions = task % segments * BLOCK + tl.arange(0, BLOCK)
    offsets = task // segments * length + positions
    held = positions < length
    scored = held
    if MASKED:
        scored = tl.load(mask + offsets, mask=held, other=0) != 0
    raw = tl.where(scored, tl.load(teacher_logprobs + offsets, mask=held) - tl.load(logprobs + offsets, mask=held), 0.0)
    regulated, clipped = raw, 0.0
    if REGULATION == CLIP:
        regulated, clipped = clamp(raw, low, high), tl.sum(((raw < low) | (raw > high)).to(tl.float32), 0)
    elif REGULATION == LOG_SCALE:
        size = log(1 + tl.abs(raw), tl.abs(raw))
        regulated = tl.where(raw < 0, -size, size)
    tl.store(out + offsets, regulated, mask=held)
    tl.store(sums + 4 * task, tl.sum(raw, 0))
    tl.store(sums + 4 * task + 1, tl.sum(regulated, 0))
    tl.store(sums + 4 * task + 2, clipped)
    tl.store(sums + 4 * task + 3, tl.sum(scored.to(tl.float32), 0))


@triton.jit
def rectify_kernel(
    first_token: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    teacher_logprobs: tl.tensor,
    cross_logprobs: tl.tensor,
    weights: tl.tensor,
    alphas: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    sources: tl.tensor,
    MIXTURE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    turn = tl.program_id(0).to(tl.int64)
    begin, end = tl.load(first_token + turn), tl.load(first_token + turn + 1)
    real_end, alpha = begin + tl.load(tokens + turn), tl.load(alphas + turn)
    for start in range(begin, end, BLOCK):
        offsets = start + tl.arange(0, BLOCK).to(tl.int64)
        real = offsets < real_end
        top, aligned = tl.full([BLOCK], FLOOR, tl.float32), tl.zeros([BLOCK], tl.float32)
        crosses = cross_logprobs + offsets
        for source in range(sources):
            weight = tl.load(weights + turn * sources + source)
            cross = tl.load(crosses, mask=offsets < tl.where(weight != 0, real_end, 0), other=FLOOR)
            crosses += entries
            if MIXTURE:
                new_top = tl.maximum(top, cross)
                top, aligned = new_top, aligned * tl.exp(top - new_top) + weight * tl.exp(cross - new_top)
            else:
                aligned += weight * cross
        if MIXTURE:
            aligned = top + tl.log(aligned)
        teacher = tl.load(teacher_logprobs + offsets, mask=real)
        teacher = tl.where(alpha != 0, teacher + alpha * (aligned - teacher), teacher)
        gaps = teacher - tl.load(logprobs + offsets, mask=real)
        tl.store(out + offsets, tl.where(real, gaps, 0.0), mask=offsets < end)
