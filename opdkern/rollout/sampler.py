"""Sample from a transformers model with a lean decoding loop."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor

from opdkern.ops.thin_linear import fast_decoding
from opdkern.rollout import ranks
from opdkern.rollout.model import LanguageModel
from opdkern.rollout.prefixes import Ids, PromptCache
from opdkern.rollout.types import Engine, Rollout
from opdkern.tasks.prompts import Prompt


@dataclass(frozen=True)
class StudentSampler:
    """Samples from the student's current weights, with the prompts shared out between the ranks."""

    engine: Engine
    max_tokens: int
    temperature: float
    alone: bool = False  # for callers that wake the engine and share out the work themselves

    def sample(self, prompts: Sequence[Prompt], seed: int) -> list[Rollout]:
        def sample(share: Sequence[Prompt]) -> list[Rollout]:
            own_seed = seed ^ ranks.index() << 20
            return self.engine.sample(share, own_seed, max_tokens=self.max_tokens, temperature=self.temperature)

        if self.alone:
            return sample(prompts)
        self.engine.wake()
        return ranks.spread(sample, prompts)


@dataclass
class TransformersEngine:
    """While awake, it holds the student's weights whole and in the compute type."""

    student: LanguageModel
    stop_ids: Collection[int]
    batch_size: int
    _awake: LanguageModel | None = None

    def wake(self) -> None:
        self._awake = self._awake or self.student.inference_copy()

    def sample(self, prompts: Sequence[Prompt], seed: int, *, max_tokens: int, temperature: float) -> list[Rollout]:
        assert self._awake is not None
        sampler = TransformersSampler(self._awake, self.stop_ids, max_tokens, temperature, self.batch_size)
        return sampler.sample(prompts, seed)

    def sleep(self) -> None:
        self._awake = None

    def close(self) -> None:
        self.sleep()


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
        module = self.model.inference_copy().module
        generator = torch.Generator(self.model.device).manual_seed(seed)
        # Prompts of like length decode together, to waste little on padding, and equal ones are neighbours.
        order = sorted(range(len(prompts)), key=lambda index: (len(prompts[index].ids), prompts[index].ids))
        rollouts: dict[int, Rollout] = {}
        for start in range(0, len(order), self.batch_size):
            group = order[start : start + self.batch_size]
            with fast_decoding(module):
                decoded = self._decode(module, [prompts[i] for i in group], generator)
            rollouts.update(zip(group, decoded, strict=True))
        return [rollouts[index] for index in range(len(prompts))]

    def _decode(
        self, module: transformers.PreTrainedModel, prompts: Sequence[Prompt], generator: torch.Generator
    ) -> list[Rollout]:
        # Samples share a row of the cache for as long as they have the same prompt and response.
        equal: dict[Ids, list[int]] = {}
        for sample, prompt in enumerate(prompts):
            equal.setdefault(prompt.ids, []).append(sample)
        cache = PromptCache(module, list(equal))
        inputs, rows = [ids[-1:] for ids in equal], list(equal.values())

        responses: list[list[int]] = [[] for _ in prompts]
        logprobs: list[list[float]] = [[] for _ in prompts]
        for _ in range(self.max_tokens):
            logits = cache.read(module, inputs).logits[:, -1, : self.model.vocab_size]
            tokens, scores = (x.tolist() for x in draw(logits, self.temperature, generator, max(map(len, rows))))
            branches: dict[tuple[int, int], list[int]] = {}
            for row, samples in enumerate(rows):
                for sample, token, score in zip(samples, tokens[row], scores[row], strict=False):
                    responses[sample].append(token)
                    logprobs[sample].append(score)
                    if token not in self.stop_ids:
                        branches.setdefault((row, token), []).append(sample)
            if not branches:
                break
            cache.select([row for row, _ in branches])
            inputs, rows = [(token,) for _, token in branches], list(branches.values())

        notes = [{"sampler_logprobs": torch.tensor(scores)} for scores in logprobs]
        return [
            Rollout(prompt, tuple(ids), ids[-1] in self.stop_ids, note)
            for prompt, ids, note in zip(prompts, responses, notes, strict=True)
        ]


def draw(logits: Tensor, temperature: float, generator: torch.Generator, count: int = 1) -> tuple[Tensor, Tensor]:
    """Independent tokens for each row and their log-probabilities, both [rows, count]. Temperature 0 is greedy.

    Inverting the cumulative sum takes one random number a token, where `multinomial` takes one a vocabulary entry.
    """
    if temperature == 0:
        return logits.argmax(-1, keepdim=True).expand(-1, count), logits.new_zeros(len(logits), count)
    probabilities = (logits.float() / temperature).softmax(-1)
    cumulative = probabilities.cumsum(-1)
    # In (0, 1], so that the search can land neither past the end nor on an impossible token.
    uniform = 1 - torch.rand(len(logits), count, generator=generator, device=logits.device)
    # The clamp only acts on NaN logits, whose step is then skipped for its gradient.
    tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp(max=logits.shape[-1] - 1)
    return tokens, probabilities.gather(-1, tokens).log()
