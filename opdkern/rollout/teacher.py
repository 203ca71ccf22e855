"""A teacher that runs in the training process."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import opdkern
from opdkern.rollout import ranks
from opdkern.rollout.model import LanguageModel
from opdkern.rollout.packing import pack
from opdkern.rollout.types import Rollout


@dataclass(frozen=True)
class LocalTeacher:
    model: LanguageModel
    micro_batch_tokens: int

    @torch.no_grad()
    def logprobs(self, rollouts: Sequence[Rollout], temperature: float) -> list[Tensor]:
        scores: dict[int, Tensor] = {}
        for batch in pack(rollouts, self.micro_batch_tokens, self.model.device):
            with self.model.autocast():
                hidden = self.model.hidden(batch.for_teacher())
                logprobs = opdkern.linear_logprobs(hidden, self.model.head, batch.tokens, temperature=temperature)
            scores.update(zip(batch.places, logprobs.cpu().split(batch.lengths), strict=False))
        scores = {place: score for share in ranks.gather(scores) for place, score in share.items()}
        return [scores[place] for place in range(len(rollouts))]
