"""Lay rollouts end to end, without padding, in micro-batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from opdkern.rollout import ranks
from opdkern.rollout.types import Rollout


@dataclass(frozen=True)
class Batch:
    rollouts: Sequence[Rollout]
    input_ids: Tensor  # [1, inputs]
    position_ids: Tensor  # [1, inputs]; a restart at 0 is how transformers tells the sequences apart
    scored: Tensor  # [tokens]: the input position that predicts each response token
    tokens: Tensor  # [tokens]: all responses, end to end
    places: Sequence[int] = ()  # its rollouts' indices in what was packed; none if it only keeps a rank in step

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], device: torch.device) -> "Batch":
        inputs: list[int] = []
        positions: list[int] = []
        scored: list[int] = []
        for rollout in rollouts:
            sequence = _inputs(rollout)
            inputs += sequence
            positions += range(len(sequence))
            scored += range(len(inputs) - len(rollout.response), len(inputs))
        tokens = [token for rollout in rollouts for token in rollout.response]
        tensor = partial(torch.tensor, device=device)
        return cls(rollouts, tensor([inputs]), tensor([positions]), tensor(scored), tensor(tokens))

    @property
    def lengths(self) -> list[int]:
        return [len(rollout.response) for rollout in self.rollouts]

    @property
    def sequences(self) -> list[tuple[int, ...]]:
        """What the model reads for each rollout."""
        return [_inputs(rollout) for rollout in self.rollouts]

    def for_teacher(self) -> "Batch":
        """The same `tokens` in the same order, each response after its teacher's prompt."""
        if all(rollout.teacher_prompt is None for rollout in self.rollouts):
            return self
        return Batch.of([rollout.for_teacher() for rollout in self.rollouts], self.tokens.device)

    def note(self, name: str) -> Tensor:
        """The rollouts' notes of that name, lined up with `tokens`."""
        return torch.cat([rollout.notes[name] for rollout in self.rollouts]).to(self.tokens.device)


def pack(rollouts: Sequence[Rollout], budget: int, device: torch.device) -> Iterator[Batch]:
    """This rank's micro-batches, of at most `budget` input tokens for either model. A longer rollout gets its own.

    Sharded models run in step. So all ranks get equally many, with rollouts of the same class at the same time.
    """
    for _, run in groupby(range(len(rollouts)), lambda place: type(rollouts[place])):
        sizes = {place: max(map(len, map(_inputs, (rollouts[place], rollouts[place].for_teacher())))) for place in run}
        shares = [_within(budget, share, sizes) for share in _even_shares(sizes, ranks.size())]
        mine = shares[ranks.index()]
        for places in mine:
            yield replace(Batch.of([rollouts[place] for place in places], device), places=places)
        for _ in range(max(map(len, shares)) - len(mine)):
            yield Batch.of([rollouts[min(sizes, key=sizes.__getitem__)]], device)


def _even_shares(sizes: Mapping[int, int], count: int) -> list[list[int]]:
    shares: list[list[int]] = [[] for _ in range(count)]
    start, total = 0, sum(sizes.values())
    for place, size in sizes.items():
        shares[(2 * start + size) * count // (2 * total)].append(place)
        start += size
    return shares


def _within(budget: int, places: Sequence[int], sizes: Mapping[int, int]) -> list[list[int]]:
    groups: list[list[int]] = []
    used = 0
    for place in places:
        if not groups or used + sizes[place] > budget:
            groups.append([])
            used = 0
        groups[-1].append(place)
        used += sizes[place]
    return groups


def _inputs(rollout: Rollout) -> tuple[int, ...]:
    # The last token is only predicted, so no model needs to read it.
    return rollout.prompt.ids + rollout.response[:-1]
