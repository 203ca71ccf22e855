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

    def for_teacher(self) -> "Batch":
        """The same `tokens` in the same order, each response after its teacher's prompt."""
        if all(rollout.teacher_prompt is None for rollout in self.rollouts):
            return self
        return Batch.of([rollout.for_teacher() for rollout in self.rollouts], self.tokens.device)

    def note(self, name: str) -> Tensor:
        """The rollouts' notes of that name, lined up with `tokens`."""
        return torch.cat([rollout.notes[name] for rollout in self.rollouts]).to(self.tokens.device)


def pack(rollouts: Sequence[Rollout], budget: int, device: torch.device) -> Iterator[Batch]:
    """Micro-batches of at most `budget` input tokens for either model, in order. A longer rollout gets its own."""
    group: list[Rollout] = []
    used = 0
    for rollout in rollouts:
        size = max(len(_inputs(rollout)), len(_inputs(rollout.for_teacher())))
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
