"""Sample from a transformers model with a lean decoding loop."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from opdkern.rollout.model import LanguageModel
from opdkern.rollout.types import Rollout
from opdkern.tasks.prompts import Prompt


@dataclass(frozen=True)
class TransformersSampler:
    """Draws from the whole distribution: the model's own generation settings (top-k, penalties) play no part."""

    model: LanguageModel
    stop_ids: Collection[int]
    max_tokens: int
    temperature: float
    batch_size: int

    @torch.no_grad()
    def sample(self, prompts: Sequence[Prompt], seed: int) -> list[Rollout]:
        module = self.model.snapshot()
        generator = torch.Generator(self.model.device).manual_seed(seed)
        # Prompts of like length decode together, to waste little on padding.
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
        rollouts: dict[int, Rollout] = {}
        for start in range(0, len(order), self.batch_size):
            group = order[start : start + self.batch_size]
            rollouts.update(zip(group, self._decode(module, [prompts[i] for i in group], generator), strict=True))
        return [rollouts[index] for index in range(len(prompts))]

    def _decode(
        self, module: transformers.PreTrainedModel, prompts: Sequence[Prompt], generator: torch.Generator
    ) -> list[Rollout]:
        device = self.model.device
        padded = pad_sequence([torch.tensor(p.ids) for p in prompts], True, -1, padding_side="left").to(device)
        inputs, mask = padded.clamp(min=0), padded >= 0
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        cache = transformers.DynamicCache(config=module.config)
        # Later releases of transformers rename this argument.
        cache_name = "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"
        options = {cache_name: cache, "use_cache": True, "logits_to_keep": 1}

        responses: list[list[int]] = [[] for _ in prompts]
        logprobs = torch.zeros(len(prompts), self.max_tokens, device=device)
        rows = list(range(len(prompts)))
        for step in range(self.max_tokens):
            logits = module(input_ids=inputs, attention_mask=mask, position_ids=positions, **options).logits
            inputs, logprobs[rows, step] = draw(logits[:, -1, : self.model.vocab_size], self.temperature, generator)
            for row, token in zip(rows, inputs[:, 0].tolist(), strict=True):
                responses[row].append(token)

            running = [index for index, row in enumerate(rows) if responses[row][-1] not in self.stop_ids]
            if not running:
                break
            if len(running) < len(rows):
                keep = torch.tensor(running, device=device)
                cache.batch_select_indices(keep)
                inputs, mask, positions, rows = inputs[keep], mask[keep], positions[keep], [rows[i] for i in running]
            mask = torch.nn.functional.pad(mask, (0, 1), value=True)
            positions = positions[:, -1:] + 1

        return [
            Rollout(prompt, tuple(ids), ids[-1] in self.stop_ids, {"sampler_logprobs": scores[: len(ids)]})
            for prompt, ids, scores in zip(prompts, responses, logprobs, strict=True)
        ]


def draw(logits: Tensor, temperature: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A token for each row, [rows, 1], and its log-probability, [rows].

    Inverting the cumulative sum takes one random number a row, where `multinomial` takes one a vocabulary entry.
    """
    probabilities = (logits.float() / temperature).softmax(-1)
    cumulative = probabilities.cumsum(-1)
    # In (0, 1], so that the search can land neither past the end nor on an impossible token.
    uniform = 1 - torch.rand(len(logits), 1, generator=generator, device=logits.device)
    # The clamp only acts on NaN logits, whose step is then skipped for its gradient.
    tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp(max=logits.shape[-1] - 1)
    return tokens, probabilities.gather(-1, tokens)[:, 0].log()
