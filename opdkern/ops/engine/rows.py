"""Finding the tokens that count, and reading and writing their rows without copying whole tensors."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Flat positions among all the tokens of a call.
Index = slice | Tensor


def chunks(total: int, limit: int) -> Iterator[slice]:
    """Equal parts of at most `limit`, so that no small remainder pays for a pass over the head."""
    parts = math.ceil(total / limit)
    return (slice(total * part // parts, total * (part + 1) // parts) for part in range(parts))


def spans(total: int, step: int) -> Iterator[slice]:
    """Parts that start at multiples of `step`, which keeps columns aligned."""
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


class LiveRows(NamedTuple):
    """The unmasked rows are the first `size` of `order`. With none masked, `order` is not used."""

    order: Tensor
    size: int
    total: int

    @classmethod
    def of(cls, mask: Tensor | None, total: int, device: torch.device) -> "LiveRows":
        if mask is None:
            return cls(torch.empty(0, dtype=torch.long, device=device), total, total)
        mask = mask.reshape(-1)
        masked = mask == 0
        # The call's one wait on a GPU.
        zeros, ones = torch.stack([masked.sum(), (mask == 1).sum()]).tolist()
        if zeros + ones != total:
            value = mask[~masked & (mask != 1)][0].item()
            raise ValueError(f"mask must hold only 0 and 1; got {value}. Pass other factors as weights=")
        return cls(masked.to(torch.uint8).argsort(stable=True), ones, total)

    def positions(self, part: slice) -> Index:
        return part if self.size == self.total else self.order[part]


def take_rows(tensor: Tensor, index: Index) -> Tensor:
    """Rows of a [..., width] tensor, by flat position."""
    with contextlib.suppress(RuntimeError):
        tensor = tensor.view(-1, tensor.shape[-1])
    if tensor.dim() == 2:
        return tensor[index] if isinstance(index, slice) else tensor.index_select(0, index)
    # A slice such as logits[:, :-1] has no flat view, and reshaping would copy all of it.
    flat = torch.arange(index.start, index.stop, device=tensor.device) if isinstance(index, slice) else index
    coordinates = []
    for size in reversed(tensor.shape[:-1]):
        coordinates.append(flat % size)
        flat = flat // size
    return tensor[tuple(reversed(coordinates))]
