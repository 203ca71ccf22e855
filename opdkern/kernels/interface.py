"""What a back end offers the engine: a matrix product, and statistics and gradients of rows of logits."""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

# Kernels number these options by their position.
KINDS = ("reverse_kl", "forward_kl", "jsd")
REGULATIONS = (None, "clip", "log_scale")

# Stands in for a logit of minus infinity: it has no mass, and zero times it is zero.
LOGIT_FLOOR = -1e30
# Token ids travel beside the statistics, as fp32.
MAX_VOCAB = 2**24
# How many chosen rows of a head to copy at once, where a product cannot read them in place.
GATHERED_ROWS = 512


class Logits(NamedTuple):
    """A tile whose logits are `scale * raw`, or `cap * tanh(scale * raw / cap)` where `cap` is not zero."""

    raw: Tensor
    scale: float = 1.0
    cap: float = 0.0


class Stat(IntEnum):
    """Columns of row statistics. A log-prob is `(logit - PEAK) - LOG_SUM`: kept apart, they resolve p next to 1."""

    PEAK_INDEX = 0
    PEAK = 1
    LOG_SUM = 2
    ENTROPY = 3
    TEACHER_PEAK = 4
    TEACHER_LOG_SUM = 5
    TEACHER_AT_PEAK = 6  # the teacher's logit at the student's peak
    CENTRE = 7  # the mean under p of the gradient's score, less the score at the peak
    DIVERGENCE = 8


SOFTMAX_STATS = int(Stat.TEACHER_PEAK)
DIVERGENCE_STATS = len(Stat)


class SoftmaxGradient(NamedTuple):
    """A gradient by the logits: `p * (constant + linear * log p)`, except at `ids`, where it is `values`."""

    stats: Tensor
    coefficients: Tensor  # [rows, 2]: constant, linear
    ids: Tensor  # [rows, k], distinct in each row, as floats
    values: Tensor  # [rows, k]


class Rectification(NamedTuple):
    """Contiguous inputs of AlignOPSD's rectified gap. Turn u owns entries `first_token[u : u + 2]` of each flat row."""

    first_token: Tensor  # [turns + 1]
    tokens: Tensor  # [turns]: how many of its entries are real; the rest are padding
    logprobs: Tensor  # [entries]
    teacher_logprobs: Tensor  # [entries]
    cross_logprobs: Tensor  # [sources, entries]; not read where the weight or alpha is zero
    weights: Tensor  # [turns, sources]
    alpha: Tensor  # [turns]


class Backend(ABC):
    """Tiles have contiguous rows. Gradients are by the raw values, and go to `out`, apart from the logits.

    A gradient may cover any run of columns, from `first_column`. Its peak column takes the logits saved in the
    statistics, since a product of another shape may round differently and that entry is a small difference.
    """

    name: str
    sum_dtype = torch.float32
    scratch_tiles = 0  # the row functions' temporaries, in tiles of logits
    may_overwrite_teacher = False  # whether each row of `out` may start where the teacher's row does
    product_dtype: torch.dtype | None = None  # the first operand's, where `matmul` is our own kernel
    tile_dtypes: tuple[torch.dtype, ...]  # what the row kernels read and write

    @abstractmethod
    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which `matmul` takes values of this precision."""

    def weight_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The narrowest type in which it takes them as its second operand."""
        return self.operand_dtype(dtype)

    @abstractmethod
    def chunk_rows(self) -> tuple[int, int]:
        """The fewest rows that keep a product with the whole head compute-bound, and the most that still gain."""

    @abstractmethod
    def walk_bytes(self) -> int:
        """The best size for all the tiles of one step along the vocabulary."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocates a large buffer."""
        return torch.empty(shape, dtype=dtype, device=device)

    def discard(self, buffer: Tensor) -> None:  # noqa: B027
        """Says that a contiguous part of a buffer will not be read again, so that its memory may go back early."""

    def scale_rows(self, source: Tensor, factor: Tensor, out: Tensor, ids: Tensor | None = None) -> None:
        """`out = source * factor`, rounded once. Given `ids`, from those rows of `source`, and zero for an id of -1."""
        if ids is None:
            torch.mul(source, factor, out=out)
            return
        out.zero_()
        for rows in (ids >= 0).nonzero()[:, 0].split(GATHERED_ROWS):
            out[rows] = (source[ids[rows]] * factor).to(out.dtype)

    def multiply_at(self, a: Tensor, matrix: Tensor, ids: Tensor, out: Tensor, *, transposed: bool) -> bool:
        """`out = a @ matrix[ids]`, or by its transpose, if that can be done without a copy. Returns whether it was."""
        return False

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor, out: Tensor, *, add: bool) -> None:
        """`out = a @ b`, or `out += a @ b`, with no rounding to the operands' type. Operands may be transposed."""

    @abstractmethod
    def softmax_stats(self, logits: Logits, stats: Tensor) -> None:
        """Fills the first `SOFTMAX_STATS` columns of `stats`, from whole rows."""

    @abstractmethod
    def softmax_gradient(self, logits: Logits, gradient: SoftmaxGradient, first_column: int, out: Tensor) -> None:
        """Writes the gradient out in full."""

    @abstractmethod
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
        """Fills `stats` from whole rows, or writes the gradient times `upstream` ([rows, 1]) to `out`, or both."""

    @abstractmethod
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
        """Regulated advantages of contiguous inputs.

        `with_stats` adds their means over the last dimension, the same before regulation, and the share clipped.
        """

    @abstractmethod
    def rectify(self, inputs: Rectification, mixture: bool) -> Tensor:
        """The rectified gaps, zero on padding. Sources are mixed as probabilities, or else as log-probs."""


def advantage_stats(sums: Tensor) -> list[Tensor]:
    """From [..., 4] sums over each row: of raw advantages, regulated ones, tokens clipped and tokens scored."""
    raw, regulated, clipped, scored = sums.unbind(-1)
    lengths = scored.clamp(min=1)
    return [regulated / lengths, raw / lengths, clipped.sum() / scored.sum().clamp(min=1)]


def advantage_buffers(logprobs: Tensor) -> list[Tensor]:
    means = logprobs.new_empty(logprobs.shape[:-1])
    values = torch.empty_like(logprobs, memory_format=torch.contiguous_format)
    return [values, means, torch.empty_like(means), logprobs.new_empty(())]
