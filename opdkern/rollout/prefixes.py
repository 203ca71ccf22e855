"""Run sequences through a key-value cache, reading what they have in common once."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from opdkern.rollout.types import Rollout

Ids = tuple[int, ...]


class PromptCache:
    """A row for each of some distinct prompts, which has read all but the prompt's last token."""

    def __init__(self, module: transformers.PreTrainedModel, prompts: Sequence[Ids]) -> None:
        self.device = module.device
        self.cache = transformers.DynamicCache(config=module.config)
        self.mask = torch.zeros(1, 0, dtype=torch.bool, device=self.device)
        # Later releases of transformers rename this argument.
        self.argument = "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"

        stems = [prompt[:-1] for prompt in prompts]
        # An opening that all share leaves padding in mid-row, which an attention window would count as tokens.
        windowed = any(self.cache.is_sliding) or hasattr(module.config, "window_size")
        opening = () if windowed else stems[0][: common_length(min(stems), max(stems))]
        if opening:
            self.read(module.base_model, [opening])
        self.select([0] * len(stems))
        if any(rests := [stem[len(opening) :] for stem in stems]):
            self.read(module.base_model, rests, padding_side="left")

    def select(self, rows: list[int]) -> None:
        """Keep these rows, in this order. A row may be repeated."""
        if rows != list(range(len(self.mask))):
            index = torch.tensor(rows, device=self.device)
            self.cache.batch_select_indices(index)
            self.mask = self.mask[index]

    def read(self, forward: torch.nn.Module, rows: Sequence[Ids], padding_side: str = "right", **options: Any) -> Any:
        """Continue each row with its ids, and return the output of `forward`."""
        tensors = [torch.tensor(ids, dtype=torch.long) for ids in rows]
        padded = pad_sequence(tensors, True, -1, padding_side).to(self.device)
        self.mask = torch.cat([self.mask, padded >= 0], dim=1)
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -padded.shape[1] :]
        options |= {self.argument: self.cache, "use_cache": True}
        return forward(input_ids=padded.clamp(min=0), attention_mask=self.mask, position_ids=positions, **options)


def shared_hidden(module: transformers.PreTrainedModel, rollouts: Sequence[Rollout]) -> Tensor:
    """The states that predict the responses, end to end: [tokens, width]."""
    prompts, pairs = _distinct(rollouts)
    cache = PromptCache(module, list(prompts))
    cache.select([prompts[prompt] for prompt, _ in pairs])
    hidden = cache.read(module.base_model, [prompt[-1:] + ids[:-1] for prompt, ids in pairs]).last_hidden_state
    scored = [
        pairs[rollout.prompt.ids, rollout.response] * hidden.shape[1] + offset
        for rollout in rollouts
        for offset in range(len(rollout.response))
    ]
    return hidden.flatten(0, 1).index_select(0, torch.tensor(scored, device=hidden.device))


def _distinct(rollouts: Sequence[Rollout]) -> tuple[dict[Ids, int], dict[tuple[Ids, Ids], int]]:
    """The row of each distinct prompt, and of each distinct prompt with a response."""
    prompts: dict[Ids, int] = {}
    pairs: dict[tuple[Ids, Ids], int] = {}
    for rollout in rollouts:
        prompts.setdefault(rollout.prompt.ids, len(prompts))
        pairs.setdefault((rollout.prompt.ids, rollout.response), len(pairs))
    return prompts, pairs


def common_length(first: Ids, last: Ids) -> int:
    """How many tokens two sequences open with alike. `first` sorts no later than `last`."""
    return next((place for place, token in enumerate(first) if token != last[place]), len(first))
