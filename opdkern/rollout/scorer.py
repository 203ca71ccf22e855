"""Score many responses under few prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

import opdkern
from opdkern.rollout import ranks
from opdkern.rollout.model import LanguageModel
from opdkern.rollout.prefixes import Ids, shared_hidden
from opdkern.rollout.types import Rollout

# Without gradient, a token takes a small part of the memory that it does in training.
_CACHED_PER_TRAINED_TOKEN = 16


@dataclass(frozen=True)
class SharedPrefixScorer:
    """A `Teacher` that reads a prompt once for all its responses, and scores a repeated pair once."""

    model: LanguageModel
    micro_batch_tokens: int

    @torch.no_grad()
    def logprobs(self, rollouts: Sequence[Rollout], temperature: float) -> list[Tensor]:
        distinct = {_key(rollout): rollout for rollout in rollouts}
        # Ranks make different numbers of passes, so they cannot gather a sharded model's layers together.
        model = self.model.inference_copy() if self.model.sharded else self.model
        keys = sorted(distinct)  # prompts that open alike are then neighbours
        found = ranks.spread(lambda share: self._score(model, [distinct[key] for key in share], temperature), keys)
        scores = dict(zip(keys, found, strict=True))
        return [scores[_key(rollout)] for rollout in rollouts]

    def _score(self, model: LanguageModel, rollouts: Sequence[Rollout], temperature: float) -> list[Tensor]:
        scores: list[Tensor] = []
        with model.autocast():
            for group in self._groups(rollouts):
                tokens = torch.tensor([t for rollout in group for t in rollout.response], device=model.device)
                hidden = shared_hidden(model.module, group)
                logprobs = opdkern.linear_logprobs(hidden, model.head, tokens, temperature=temperature)
                scores += logprobs.cpu().split([len(rollout.response) for rollout in group])
        return scores

    def _groups(self, rollouts: Sequence[Rollout]) -> Iterator[list[Rollout]]:
        """Runs of rollouts whose cache fits the budget. A prompt's responses part only if they alone exceed it."""
        budget = _CACHED_PER_TRAINED_TOKEN * self.micro_batch_tokens
        group: list[Rollout] = []
        for _, run in groupby(rollouts, lambda rollout: rollout.prompt.ids):
            alike = list(run)
            rows = max(1, budget // _padded_width(alike))
            for start in range(0, len(alike), rows):
                part = alike[start : start + rows]
                if group and (len(group) + len(part)) * _padded_width(group + part) > budget:
                    yield group
                    group = []
                group += part
        if group:
            yield group


def _padded_width(rollouts: Sequence[Rollout]) -> int:
    return max(len(rollout.prompt.ids) for rollout in rollouts) + max(len(rollout.response) for rollout in rollouts)


def _key(rollout: Rollout) -> tuple[Ids, Ids]:
    return rollout.prompt.ids, rollout.response
