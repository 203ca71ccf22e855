"""Span credit for trainers that keep a whole trajectory in one row, with a mask that is zero between its turns."""

from typing import Any

import torch
from torch import Tensor

import opdkern


def turn_starts(response_mask: Tensor) -> Tensor:
    """True at each turn's first token. Its sum over a row is that trajectory's entry in `match_turns`'s lengths."""
    mask = response_mask.bool()
    return mask & ~torch.nn.functional.pad(mask, (1, 0))[:, :-1]


def span_advantages(
    gaps: Tensor, response_mask: Tensor, advantages: Tensor, *, distance: Tensor | None = None, **options: Any
) -> Tensor:
    """`opdkern.span_credit` for `gaps` and a mask of [rows, tokens], and one advantage for each row.

    `distance` and the other per-turn `options` list the turns row by row. Without `distance`, each turn is a span.
    """
    if gaps.dim() != 2 or response_mask.shape != gaps.shape or advantages.shape != gaps.shape[:1]:
        shapes = ", ".join(str(tuple(values.shape)) for values in (gaps, response_mask, advantages))
        raise ValueError(f"gaps and response_mask must be [rows, tokens], and advantages [rows]; got {shapes}")
    mask, starts = response_mask.bool(), turn_starts(response_mask)
    result = torch.zeros_like(gaps, dtype=torch.float32)
    turns = starts.sum(1)
    played = turns > 0
    if played.any():
        token_counts = torch.bincount(starts[mask].cumsum(0) - 1)
        options.setdefault("allocation", "turn" if distance is None else "span")
        # Credit moves only within a trajectory, so each may stand as a task of its own.
        result[mask] = opdkern.span_credit(
            gaps[mask], token_counts, turns[played, None], advantages=advantages[played], distance=distance, **options
        )
    return result
