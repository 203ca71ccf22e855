"""A teacher behind a vLLM server."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdkern.rollout import ranks
from opdkern.rollout.types import Rollout
from opdkern.rollout.vllm_server import VLLMServer


class Scores(NamedTuple):
    logprobs: Tensor  # [tokens]: of the response's own tokens
    top_ids: Tensor  # [tokens, k]
    top_logprobs: Tensor  # [tokens, k]


@dataclass(frozen=True)
class ServedTeacher:
    """Gives log-probs at temperature 1, of a response's tokens and of its own `top_k` likeliest."""

    server: VLLMServer
    vocab_size: int
    top_k: int
    swaps: Mapping[int, int] = field(default_factory=dict)  # stop tokens that trade places in what it predicts

    def logprobs(self, rollouts: Sequence[Rollout], temperature: float) -> list[Tensor]:
        if temperature != 1:
            raise ValueError(f"a served teacher scores at temperature 1, not {temperature}")
        return [scores.logprobs for scores in self.scores(rollouts, 0)]

    def scores(self, rollouts: Sequence[Rollout], k: int) -> list[Scores]:
        return ranks.spread(lambda share: self.server.each(lambda rollout: self._score(rollout, k), share), rollouts)

    def _score(self, rollout: Rollout, k: int) -> Scores:
        # A stop token can only come last, where it is predicted but never read.
        *start, last = rollout.response
        response = [*start, self.swaps.get(last, last)]
        ids = [*rollout.for_teacher().prompt.ids, *response]

        def read(choice: Any) -> Scores:
            steps = choice["prompt_logprobs"][len(ids) - len(response) :]
            own = [step[str(token)]["logprob"] for token, step in zip(response, steps, strict=True)]
            tops = [self._likeliest(step, k) for step in steps]
            top_ids = torch.tensor([list(top) for top in tops], dtype=torch.long)
            return Scores(torch.tensor(own), top_ids, torch.tensor([list(top.values()) for top in tops]))

        return self.server.complete(ids, {"max_tokens": 1, "temperature": 0, "prompt_logprobs": k}, read)

    def _likeliest(self, step: Mapping[str, Any], k: int) -> dict[int, float]:
        """Exactly k of the shared tokens. vLLM's list also has the response's own, and may have a head's padding."""
        listed = {self.swaps.get(int(token), int(token)): entry["logprob"] for token, entry in step.items()}
        likeliest = sorted(listed, key=listed.__getitem__, reverse=True)[:k]
        top = {token: listed[token] for token in likeliest if token < self.vocab_size}
        if len(top) < k:
            # Free places go to the last ids, with an even share of the remaining mass.
            even_share = max(1 - sum(map(math.exp, top.values())), 1e-9) / (self.vocab_size - len(top))
            unlisted = (token for token in reversed(range(self.vocab_size)) if token not in top)
            top |= dict.fromkeys(islice(unlisted, k - len(top)), math.log(even_share))
        return top
