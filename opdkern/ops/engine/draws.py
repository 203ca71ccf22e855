"""The random choices of `approximate=True`: which columns a block of rows keeps, and which rows are audited."""

import math

import torch
from torch import Tensor

from opdkern.kernels.interface import Logits, Stat
from opdkern.kernels.portable import Portable

# Rows that share a sample. Fewer keep fewer columns, but read the heads more often.
BLOCK_ROWS = 64
# A column is certain to be kept if its norm is above this share of the gradient's.
THRESHOLD = 2.0**-13
_LEAST_CHANCE = 2.0**-10
# Rows of little weight count as this much of the heaviest, so that their statistics still mean something.
_LEAST_WEIGHT = 1 / 16

# Reading the teacher's head costs about as much as projecting this many rows.
PILOT_ROWS = 32
_AUDITED_SHARES = 1 / 16, 1 / 4
_WANTED_STANDARD_ERROR = 0.01


def audit_size(pilot_corrections: Tensor, mean_divergence: float, rows: int) -> int:
    """How many of `rows` more to audit, so that the mean's standard error is small beside the mean."""
    mean = pilot_corrections.mean() + mean_divergence
    wanted = (pilot_corrections.std() / (_WANTED_STANDARD_ERROR * mean)).square().nan_to_num(0).item()
    fewest, most = (max(PILOT_ROWS, share * rows) for share in _AUDITED_SHARES)
    return min(rows, math.ceil(min(max(wanted, fewest), most)))


class Sampler:
    def __init__(self, backend: Portable, vocab: int, seed: int) -> None:
        self._backend, self._vocab = backend, vocab
        self._generator = torch.Generator().manual_seed(seed)
        # Drawing takes longer than a block can spare, so each block reads the same numbers from a start of its own.
        self._uniforms = torch.rand(2 * vocab, generator=self._generator, dtype=torch.float32, device="cpu")

    def columns(self, logits: Logits, stats: Tensor, weights: Tensor, tokens: Tensor | None) -> tuple[Tensor, Tensor]:
        """The ids to keep, in order, and the chance that each had. Peaks and `tokens` are always kept."""
        peak, log_sum, weights = stats[:, Stat.PEAK], stats[:, Stat.LOG_SUM], weights.abs()
        weights = (weights / weights.max()).nan_to_num_(1.0).clamp_(min=_LEAST_WEIGHT)
        norms = self._backend.column_norms(logits, peak + log_sum - weights.log())
        norms.index_fill_(0, stats[:, Stat.PEAK_INDEX].long(), torch.inf)
        if tokens is not None:
            norms.index_fill_(0, tokens, torch.inf)
        # p (1 - p) at a row's peak stands for the size of its gradient.
        size = ((-log_sum).exp() * (-log_sum).expm1() * weights).norm().item()
        start = int(torch.randint(self._vocab, (), generator=self._generator, device="cpu"))
        uniforms = self._uniforms[start : start + self._vocab]
        return self._backend.draw_columns(norms, uniforms, THRESHOLD * size, _LEAST_CHANCE)

    def shuffled(self, rows: Tensor) -> Tensor:
        return rows[torch.randperm(len(rows), generator=self._generator, device="cpu")]
