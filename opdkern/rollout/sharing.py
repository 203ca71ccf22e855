"""Lay a micro-batch out as a tree, so that one forward pass reads each common opening once."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from opdkern.rollout.attention import Part, group_sizes
from opdkern.rollout.packing import Batch
from opdkern.rollout.prefixes import Ids, common_length

# A tree needs masks where packing has plain causal attention, so it must save this share of the tokens.
_LEAST_SAVING = 0.1


class Tree:
    """In sorted order, each sequence adds the tokens in which it differs from the one before."""

    def __init__(self, batch: Batch) -> None:
        sequences, device = batch.sequences, batch.tokens.device
        ids: list[int] = []
        positions: list[int] = []
        paths: dict[Ids, Tensor] = {}  # where each of a sequence's tokens lies
        added, path = [], torch.zeros(0, dtype=torch.long)
        for sequence, common in _branches(sequences):
            added.append(len(sequence) - common)
            paths[sequence] = path = torch.cat([path[:common], torch.arange(len(ids), len(ids) + added[-1])])
            ids += sequence[common:]
            positions += range(common, len(sequence))
        self.input_ids, self.position_ids = (torch.tensor([values], device=device) for values in (ids, positions))
        scored = [paths[sequence][-length:] for sequence, length in zip(sequences, batch.lengths, strict=True)]
        self.scored = torch.cat(scored).to(device)

        self._sizes = group_sizes(added, device)
        keys, self._masks = [], []
        branches = iter(zip(paths.values(), added, strict=True))
        for end, size in zip(accumulate(self._sizes), self._sizes, strict=True):
            members = [next(branches)]
            while members[-1][0][-1] + 1 < end:
                members.append(next(branches))
            seen = torch.cat([path for path, _ in members]).unique().to(device)
            on_path = torch.cat([torch.isin(seen, path.to(device)).expand(count, -1) for path, count in members])
            keys.append(seen)
            self._masks.append(on_path & (seen <= torch.arange(end - size, end, device=device)[:, None]))
        self._keys, self._key_counts = torch.cat(keys), [len(seen) for seen in keys]

    def parts(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Iterator[Part]:
        """The model's own mask knows nothing of the tree, and is not used."""
        keys, values = (x.index_select(2, self._keys).split(self._key_counts, dim=2) for x in (key, value))
        masks = (own[None, None] for own in self._masks)
        return zip(query.split(self._sizes, dim=2), keys, values, masks, strict=True)


def worth_sharing(batch: Batch) -> bool:
    distinct = sum(len(sequence) - common for sequence, common in _branches(batch.sequences))
    return distinct <= (1 - _LEAST_SAVING) * batch.input_ids.numel()


def _branches(sequences: Sequence[Ids]) -> list[tuple[Ids, int]]:
    """Each distinct sequence in order, with how many of its tokens the one before has too."""
    ordered = sorted(set(sequences))
    return [(each, common_length(before, each)) for before, each in zip([(), *ordered], ordered, strict=False)]
