"""A transformers model seen as a backbone and a head, so that training never asks it for logits."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import opdkern
from opdkern.rollout.attention import Blocks, attend_in_blocks
from opdkern.rollout.packing import Batch
from opdkern.rollout.sharing import Tree, worth_sharing
from opdkern.rollout.types import Rollout
from opdkern.rollout.weights import Outline, whole
from opdkern.tasks.prompts import Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Root(nn.Module):
    """Runs any work as its forward pass, the only time at which FSDP2 has the model's head whole."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model  # with its adapters, if it has any

    def forward[Result](self, work: Callable[[], Result]) -> Result:
        return work()


class LanguageModel:
    """Computes in `dtype` over the first `vocab_size` tokens. Refuses a model that it would score wrongly.

    `model` is a transformers model or a peft model around one. `place` moves or shards it, and returns its device.
    """

    def __init__(
        self, model: Any, vocab_size: int, dtype: torch.dtype, place: Callable[[Root], torch.device] | None = None
    ) -> None:
        self.vocab_size, self.dtype = vocab_size, dtype
        # Dropout stays off: with it, the policy being scored is not the one that was sampled.
        self._hold(model.eval())
        self._takes_blocks = attend_in_blocks(self.module)
        # The longest sequence that may share its opening with others. A tree's masks have no windows.
        self.sharing_limit = _narrowest_window(self.module.config) if self._takes_blocks else 0
        self._outline = Outline(model)
        self.device = place(self.root) if place else self.module.device
        with torch.no_grad():
            self.root(self._verify)

    def _hold(self, model: Any) -> None:
        self.root = Root(model)
        self.has_adapters = hasattr(model, "merge_and_unload")
        self.module: PreTrainedModel = model.get_base_model() if self.has_adapters else model
        self.head = opdkern.Head.of(self.module, vocab_size=self.vocab_size)

    @property
    def sharded(self) -> bool:
        """If so, all ranks must run and copy this model together."""
        return any(isinstance(weight, DTensor) for weight in self.root.parameters())

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def inference_copy(self) -> LanguageModel:
        """The model whole and in the compute type, until its next update. Weights that are so already are shared."""
        if not self.sharded and all(weight.dtype == self.dtype for weight in self.root.parameters()):
            return self
        return self._copy(lambda weight: whole(weight, self.dtype, self.device))

    def frozen_copy(self) -> LanguageModel:
        """The model as it is now, as a teacher or a reference. It shares the weights that are not trained."""
        return self._copy(lambda weight: whole(weight, self.dtype, self.device, copy=weight.requires_grad))

    def export(self, dtype: torch.dtype, device: torch.device) -> Any:
        """A plain transformers or peft model with the current weights. Merging its adapters does not change ours."""
        return self._outline.filled_from(self.root.model, lambda w: whole(w, dtype, device, copy=self.has_adapters))

    @torch.no_grad()
    def merged(self) -> PreTrainedModel:
        """A plain transformers model in the compute type, with any adapters merged in, until the next update."""
        model = self.export(self.dtype, self.device)
        return model.merge_and_unload() if self.has_adapters else model

    def _copy(self, convert: Callable[[Tensor], Tensor]) -> LanguageModel:
        other = copy.copy(self)
        other._hold(self._outline.filled_from(self.root.model, convert))
        return other

    def hidden(self, batch: Batch) -> Tensor:
        """The states that predict `batch.tokens`: [tokens, width]."""
        lengths = [len(sequence) for sequence in batch.sequences]
        if max(lengths) <= self.sharing_limit and worth_sharing(batch):
            tree = Tree(batch)
            return self._read(tree, blocks=tree)
        return self._read(batch, **({"blocks": Blocks(lengths, self.device)} if self._takes_blocks else {}))

    def _read(self, inputs: Batch | Tree, **options: Any) -> Tensor:
        output = self.module.base_model(inputs.input_ids, position_ids=inputs.position_ids, use_cache=False, **options)
        return output.last_hidden_state[0].index_select(0, inputs.scored)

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
        if not (error := _distance(packed, hidden)) <= packing_tolerance:
            raise ValueError(
                f"{name} is not supported: it does not keep packed sequences apart "
                f"(hidden states change by {error:.0%} next to another sequence)"
            )

        # Layers that mix tokens other than by attention would read a tree as one text. `second` sorts last.
        sibling = Rollout(second.prompt, (*second.response[:1], *[0] * 8))
        shared = self.hidden(Batch.of([sibling, second], self.device))[-len(hidden) :]
        if not _distance(shared, hidden) <= packing_tolerance:
            self.sharing_limit = 0


def _distance(found: Tensor, expected: Tensor) -> Tensor:
    return (found.float() - expected.float()).norm() / expected.float().norm()


def _narrowest_window(config: Any) -> float:
    names = ("sliding_window", "attention_chunk_size")
    return min(getattr(config.get_text_config(), name, None) or math.inf for name in names)
