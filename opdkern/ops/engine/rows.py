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


@contextlib.contextmanager
def checked_tokens(tokens: Tensor | None, mask: Tensor | None, vocab: int) -> Iterator[Tensor | None]:
    """Yields flat ids that are safe to gather, and raises if an unmasked one is out of range."""
    if tokens is None or not tokens.numel():
        yield None
        return
    tokens = (tokens if mask is None else torch.where(mask != 0, tokens, 0)).reshape(-1).long()
    extremes = torch.stack(tokens.aminmax()).to("cpu", non_blocking=tokens.is_cuda)

    def check() -> None:
        for value in extremes.tolist():
            if not 0 <= value < vocab:
                raise ValueError(f"tokens must be in [0, {vocab}); got {value}. Leave padding out with mask=")

    if not tokens.is_cuda:
        check()
        yield tokens
        return
    # Look only once the call's work is queued, so that the GPU never idles for the answer.
    copied = torch.cuda.current_stream(tokens.device).record_event()
    yield tokens.clamp(0, vocab - 1)
    copied.synchronize()
    check()
