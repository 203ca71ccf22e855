"""A transformers model seen as a backbone and a head, so that training never asks it for logits."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import opdkern
from opdkern.rollout.packing import Batch
from opdkern.rollout.prefixes import shared_hidden, shared_tokens
from opdkern.rollout.types import Rollout
from opdkern.tasks.prompts import Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class LanguageModel:
    """Computes in `dtype` over the first `vocab_size` tokens. Refuses a model that it would score wrongly."""

    shares_prefixes = False  # whether `hidden` reads a micro-batch's common text once, where that halves the work

    def __init__(self, module: PreTrainedModel, vocab_size: int, dtype: torch.dtype) -> None:
        # Dropout stays off: with it, the policy being scored is not the one that was sampled.
        self.module = module.eval()
        self.vocab_size = vocab_size
        self.dtype = dtype
        self.device = module.device
        self.head = opdkern.Head.of(module, vocab_size=vocab_size)
        self._verify()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def snapshot(self, *, independent: bool = False) -> PreTrainedModel:
        """The module with its weights cast once to the compute type. Buffers keep their precision.

        Weights that are of that type already are shared, unless the snapshot has to be `independent` of later updates.
        """
        # Left with requires_grad: without it, `matmul` copies the whole head for each row of a strided input.
        cast: dict[int, Any] = {
            id(weight): torch.nn.Parameter(weight.to(self.dtype, copy=independent))
            for weight in self.module.parameters()
        }
        return copy.deepcopy(self.module, memo=cast)

    def frozen_copy(self) -> LanguageModel:
        """The model as it is now, as a teacher or a reference."""
        frozen = copy.copy(self)
        frozen.module = self.snapshot(independent=True).requires_grad_(False)
        frozen.head = opdkern.Head.of(frozen.module, vocab_size=self.vocab_size)
        return frozen

    def hidden(self, batch: Batch) -> Tensor:
        """The states that predict `batch.tokens`: [tokens, width]."""
        if self.shares_prefixes and 2 * shared_tokens(batch.rollouts) <= batch.input_ids.numel():
            return shared_hidden(self.module, batch.rollouts)
        output = self.module.base_model(input_ids=batch.input_ids, position_ids=batch.position_ids, use_cache=False)
        return output.last_hidden_state[0, batch.scored]

    @torch.no_grad()
    def _verify(self) -> None:
        ids = torch.randint(self.vocab_size, (24,), generator=torch.Generator().manual_seed(0)).tolist()
        first, second = (Rollout(Prompt([], ids=(part[0],)), tuple(part[1:])) for part in (ids[:18], ids[18:]))
        name = f"{self.module.name_or_path} ({type(self.module).__name__})".strip()
        head_tolerance, packing_tolerance = (3e-3, 1e-2) if self.module.dtype == torch.float32 else (3e-2, 0.15)

        alone = Batch.of([second], self.device)
        hidden = self.hidden(alone)
        logits = self.module(input_ids=alone.input_ids, use_cache=False).logits[0, :, : self.vocab_size].float()
        if not logits.isfinite().all():
            raise ValueError(f"{name} gives logits that are not finite; its weights may be damaged")
        # A scale or cap that we missed shows most at the two ends.
        for tokens in (logits.argmax(-1), logits.argmin(-1)):
            own = logits.log_softmax(-1).gather(-1, tokens[:, None])[:, 0]
            error = (opdkern.linear_logprobs(hidden, self.head, tokens) - own).abs().max()
            if not error <= head_tolerance * logits.abs().max():
                raise ValueError(
                    f"{name} is not supported: its head, applied to its last hidden states, does not reproduce "
                    f"its own logits (log-probabilities differ by {error:.3g})"
                )

        packed = self.hidden(Batch.of([first, second], self.device))[-len(hidden) :]
        error = (packed.float() - hidden.float()).norm() / hidden.float().norm()
        if not error <= packing_tolerance:
            raise ValueError(
                f"{name} is not supported: it does not keep packed sequences apart "
                f"(hidden states change by {error:.0%} next to another sequence)"
            )
