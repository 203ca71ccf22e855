"""Triton device functions: elementary functions without libdevice, which the interpreter lacks, and running sums."""

import triton
import triton.language as tl

from opdkern.kernels.interface import LOGIT_FLOOR

FLOOR = tl.constexpr(LOGIT_FLOOR)
# Below this size, differences of exponentials come from a series.
SMALL = tl.constexpr(0.25)


@triton.jit
def exp_remainder(x: tl.tensor) -> tl.tensor:
    """exp(x) - 1 - x, for small x."""
    x = tl.where(tl.abs(x) < SMALL, x, 0.0)
    return x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))


@triton.jit
def expm1(x: tl.tensor, exp_x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < SMALL, x + exp_remainder(x), exp_x - 1)


@triton.jit
def log(u: tl.tensor, u_minus_one: tl.tensor) -> tl.tensor:
    """log(u). Near 1 it relies on the caller's more accurate u - 1."""
    near_one = tl.abs(u_minus_one) < 0.5
    u = tl.where(near_one, 1 + u_minus_one, u)
    return tl.log(u) + tl.where(near_one, (u_minus_one - (u - 1)) / u, 0.0)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Keeps a NaN."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def excess(p: tl.tensor, q: tl.tensor, r: tl.tensor) -> tl.tensor:
    """p log(p / q) - p + q, given r = log(p / q). It sums to the KL, and is never negative."""
    return tl.where(tl.abs(r) < SMALL, p * exp_remainder(-r), p * r - p + q)


@triton.jit
def load_logits(row: tl.tuple, columns: tl.tensor, held: tl.tensor, CAPPED: tl.constexpr) -> tl.tuple:
    """Logits from a row (pointer, scale, cap), and their derivative by the raw values. Spare lanes have no mass."""
    pointer, scale, cap = row
    z = tl.load(pointer + columns, mask=held, other=0.0).to(tl.float32) * scale
    slope = scale
    if CAPPED:
        t = -tl.abs(z) * (2 / cap)
        e = tl.exp(t)
        inverse = 1 / (1 + e)
        z = expm1(t, e) * inverse * tl.where(z < 0, cap, -cap)
        slope = scale * 4 * e * inverse * inverse
    return tl.where((z < FLOOR) | ~held, FLOOR, z), slope


# Each lane keeps its own peak, and sums relative to it, so that a row is read once and lanes meet only at its end.
# `rest` leaves out the peak's own 1, which keeps a probability next to 1 exact.


@triton.jit
def absorb(peak: tl.tensor, rest: tl.tensor, z: tl.tensor) -> tl.tuple:
    """The new peak and rest, whether z is that peak, and the weight of the lesser of the two."""
    higher = z > peak
    lesser = tl.exp(-tl.abs(z - peak))
    return tl.where(higher, z, peak), tl.where(higher, lesser * (1 + rest), rest + lesser), higher, lesser


@triton.jit
def absorb_moment(
    moment: tl.tensor, gap: tl.tensor, old_rest: tl.tensor, higher: tl.tensor, lesser: tl.tensor
) -> tl.tensor:
    """Keeps the sum of exp(z - peak) * (f - f at the peak), given the new f less f at the old peak."""
    return tl.where(higher, lesser * (moment - gap * (1 + old_rest)), moment + lesser * gap)


@triton.jit
def merge_lanes(peaks: tl.tensor, rests: tl.tensor) -> tl.tuple:
    """The row's peak and log sum, the lane that has the peak, and each lane's peak probability."""
    peak, lane = tl.max(peaks, 0, return_indices=True)
    winner = tl.arange(0, peaks.shape[0]) == lane
    weights = tl.exp(peaks - peak)
    rest = tl.sum(weights * rests + tl.where(winner, 0.0, weights), 0)
    return peak, log(1 + rest, rest), winner, weights / (1 + rest)


@triton.jit
def merge_moments(moments: tl.tensor, gaps: tl.tensor, rests: tl.tensor, shares: tl.tensor) -> tl.tensor:
    """The mean under p of f - f at the row's peak, given that difference at each lane's peak."""
    return tl.sum(shares * (moments + gaps * (1 + rests)), 0)


@triton.jit
def from_lane(values: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(lane, values, 0), 0)
