"""A teacher that runs in the training process."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import opdkern
from opdkern.rollout import ranks
from opdkern.rollout.model import LanguageModel
from opdkern.rollout.packing import Batch, pack
from opdkern.rollout.types import Rollout
from opdkern.rollout.vllm_teacher import ServedTeacher

AnyTeacher = LanguageModel | ServedTeacher


@dataclass(frozen=True)
class LocalTeacher:
    model: LanguageModel
    micro_batch_tokens: int

    @torch.no_grad()
    def logprobs(self, rollouts: Sequence[Rollout], temperature: float) -> list[Tensor]:
        scores: dict[int, Tensor] = {}
        for batch in pack(rollouts, self.micro_batch_tokens, self.model.device):
            with self.model.autocast():
                logprobs = self.model.root(partial(self._score, batch, temperature))
            scores.update(zip(batch.places, logprobs.cpu().split(batch.lengths), strict=False))
        scores = {place: score for share in ranks.gather(scores) for place, score in share.items()}
        return [scores[place] for place in range(len(rollouts))]

    def _score(self, batch: Batch, temperature: float) -> Tensor:
        hidden = self.model.hidden(batch.for_teacher())
        return opdkern.linear_logprobs(hidden, self.model.head, batch.tokens, temperature=temperature)
