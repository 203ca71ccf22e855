"""Score many responses under few prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import opdkern
from opdkern.rollout.model import LanguageModel
from opdkern.rollout.prefixes import Ids, shared_hidden
from opdkern.rollout.types import Rollout

# Without gradient, a token takes a small part of the memory that it does in training.
_CACHED_PER_TRAINED_TOKEN = 8


@dataclass(frozen=True)
class SharedPrefixScorer:
    """A `Teacher` that reads a prompt once for all its responses, and scores a repeated pair once."""

    model: LanguageModel
    micro_batch_tokens: int

    @torch.no_grad()
    def logprobs(self, rollouts: Sequence[Rollout], temperature: float) -> list[Tensor]:
        distinct = {_key(rollout): rollout for rollout in rollouts}
        scores: dict[tuple[Ids, Ids], Tensor] = {}
        with self.model.autocast():
            # Sorted by their ids, prompts that open alike are neighbours.
            for group in self._groups([distinct[key] for key in sorted(distinct)]):
                tokens = torch.tensor([t for rollout in group for t in rollout.response], device=self.model.device)
                hidden = shared_hidden(self.model.module, group)
                logprobs = opdkern.linear_logprobs(hidden, self.model.head, tokens, temperature=temperature)
                parts = logprobs.split([len(rollout.response) for rollout in group])
                scores.update(zip(map(_key, group), parts, strict=True))
        return [scores[_key(rollout)] for rollout in rollouts]

    def _groups(self, rollouts: Sequence[Rollout]) -> Iterator[Sequence[Rollout]]:
        """Runs of rollouts whose padded cache fits the budget."""
        start = prompt = response = 0
        for index, rollout in enumerate(rollouts):
            own = len(rollout.prompt.ids), len(rollout.response)
            prompt, response = max(prompt, own[0]), max(response, own[1])
            cached = (index + 1 - start) * (prompt + response)
            if index > start and cached > _CACHED_PER_TRAINED_TOKEN * self.micro_batch_tokens:
                yield rollouts[start:index]
                start, (prompt, response) = index, own
        if rollouts:
            yield rollouts[start:]


def _key(rollout: Rollout) -> tuple[Ids, Ids]:
    return rollout.prompt.ids, rollout.response
