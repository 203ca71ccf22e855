"""Lay rollouts end to end, without padding, in micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opdkern.rollout.types import Rollout


@dataclass(frozen=True)
class Batch:
    rollouts: Sequence[Rollout]
    input_ids: Tensor  # [1, inputs]
    position_ids: Tensor  # [1, inputs]; a restart at 0 is how transformers tells the sequences apart
    scored: Tensor  # [tokens]: the input position that predicts each response token
    tokens: Tensor  # [tokens]: all responses, end to end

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
        return cls(rollouts, *(torch.tensor(ids, device=device) for ids in ([inputs], [positions], scored, tokens)))

    @property
    def lengths(self) -> list[int]:
        return [len(rollout.response) for rollout in self.rollouts]

    def note(self, name: str) -> Tensor:
        """The rollouts' notes of that name, lined up with `tokens`."""
        return torch.cat([rollout.notes[name] for rollout in self.rollouts]).to(self.tokens.device)


def pack(rollouts: Sequence[Rollout], budget: int, device: torch.device) -> Iterator[Batch]:
    """Micro-batches of at most `budget` input tokens, in order. A longer rollout gets one to itself."""
    group: list[Rollout] = []
    used = 0
    for rollout in rollouts:
        size = len(_inputs(rollout))
        if group and used + size > budget:
            yield Batch.of(group, device)
            group, used = [], 0
        group.append(rollout)
        used += size
    if group:
        yield Batch.of(group, device)


def _inputs(rollout: Rollout) -> tuple[int, ...]:
    # The last token is only predicted, so no model needs to read it.
    return rollout.prompt.ids + rollout.response[:-1]
