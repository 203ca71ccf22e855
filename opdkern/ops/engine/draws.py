"""The random choices of `approximate=True`: which columns a block of rows keeps, and which rows are audited."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opdkern.kernels.interface import Logits, Stat
from opdkern.kernels.portable import Portable
from opdkern.ops.engine.rows import Index, chunks

# Rows that share a sample. Fewer keep fewer columns, but read the heads more often.
BLOCK_ROWS = 60
# Rows that the student projects at once. Only its tile is filled, so these may be more than an exact pass takes.
CHUNK_ROWS = 240
# A column is certain to be kept if its norm is above this share of the gradient's.
THRESHOLD = 2.0**-13
_LEAST_CHANCE = 2.0**-10
# Rows of little weight count as this much of the heaviest, so that their statistics still mean something.
_LEAST_WEIGHT = 1 / 16

# Reading the teacher's head costs about as much as projecting this many rows.
PILOT_ROWS = 32
_AUDITED_SHARES = 1 / 16, 1 / 4
_WANTED_STANDARD_ERROR = 0.01


class Block(NamedTuple):
    rows: slice  # within its chunk
    logits: Logits
    ids: Tensor  # the columns to keep, in order
    chances: Tensor  # the chance that each had


def audit_size(pilot_corrections: Tensor, mean_divergence: float, rows: int) -> int:
    """How many of `rows` more to audit, so that the mean's standard error is small beside the mean."""
    mean = pilot_corrections.mean() + mean_divergence
    wanted = (pilot_corrections.std() / (_WANTED_STANDARD_ERROR * mean)).square().nan_to_num(0).item()
    fewest, most = (max(PILOT_ROWS, share * rows) for share in _AUDITED_SHARES)
    return min(rows, math.ceil(min(max(wanted, fewest), most)))


class Sampler:
    def __init__(self, backend: Portable, vocab: int, seed: int, weights: Tensor) -> None:
        """`weights` are the loss's factors for all the tokens."""
        self._backend, self._vocab = backend, vocab
        self._generator = torch.Generator().manual_seed(seed)
        self._weights = (weights.abs() / weights.abs().max()).nan_to_num_(1.0).clamp_(min=_LEAST_WEIGHT)
        # Drawing takes longer than a block can spare, so each block reads the same numbers from a start of its own.
        self._uniforms = torch.rand(2 * vocab, generator=self._generator, dtype=torch.float32, device="cpu")

    def blocks(self, index: Index, logits: Logits, stats: Tensor, tokens: Tensor | None) -> Iterator[Block]:
        """Splits a chunk into blocks, and draws each one's columns. Peaks and `tokens` are always kept."""
        log_sum, weights = stats[:, Stat.LOG_SUM], self._weights[index]
        offsets, peaks = stats[:, Stat.PEAK] + log_sum - weights.log(), stats[:, Stat.PEAK_INDEX].long()
        certain = peaks[:, None] if tokens is None else torch.stack([peaks, tokens], 1)
        # p (1 - p) at a row's peak stands for the size of its gradient.
        sizes = ((-log_sum).exp() * (-log_sum).expm1() * weights).tolist()
        parts = list(chunks(len(stats), BLOCK_ROWS))
        starts = torch.randint(self._vocab, (len(parts),), generator=self._generator, device="cpu").tolist()
        for rows, start in zip(parts, starts, strict=True):
            tile = logits._replace(raw=logits.raw[rows])
            norms = self._backend.column_norms(tile, offsets[rows]).index_fill_(0, certain[rows].flatten(), torch.inf)
            uniforms, threshold = self._uniforms[start : start + self._vocab], THRESHOLD * math.hypot(*sizes[rows])
            yield Block(rows, tile, *self._backend.draw_columns(norms, uniforms, threshold, _LEAST_CHANCE))

    def shuffled(self, rows: Tensor) -> Tensor:
        return rows[torch.randperm(len(rows), generator=self._generator, device="cpu")]
