"""Attention over packed sequences, which skips the pairs that lie in different ones."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "opdkern_sdpa"
# Shorter sequences share a block of this many tokens, since a call has its own cost. The figure for GPUs is a guess.
_CPU_BLOCK, _GPU_BLOCK = 128, 1024


class Blocks:
    """Runs of whole sequences, each attended to by itself."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.sizes: list[int] = []
        for length in lengths:
            if not self.sizes or self.sizes[-1] + length > (_CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK):
                self.sizes.append(0)
            self.sizes[-1] += length
        self._masks: dict[Tensor, list[Tensor | None]] = {}

    def masks(self, mask: Tensor) -> list[Tensor | None]:
        """Each block's part of a layer's mask, or None where that is plainly causal, which has faster kernels."""
        if mask not in self._masks:
            ends = list(accumulate(self.sizes))
            starts = [0, *ends[:-1]]
            # Under a window, or with a second sequence, a block's last token does not see its first.
            plain = mask[0, 0, [end - 1 for end in ends], starts].tolist()
            self._masks[mask] = [
                None if is_plain else mask[..., start:end, start:end].contiguous()
                for start, end, is_plain in zip(starts, ends, plain, strict=True)
            ]
        return self._masks[mask]


def attend_in_blocks(module: Any) -> bool:
    """Has the model take `blocks=` in its forward pass, and returns whether it can."""
    if module.config._attn_implementation == "sdpa" and module._supports_attention_backend:
        module.set_attn_implementation(_NAME)
    return module.config._attn_implementation == _NAME


def _attend(
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    blocks: Blocks | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if blocks is None or mask is None or mask.dtype != torch.bool or options.get("position_bias") is not None:
        return sdpa_attention_forward(layer, query, key, value, mask, **options)
    parts = zip(*(x.split(blocks.sizes, dim=2) for x in (query, key, value)), blocks.masks(mask), strict=True)
    return torch.cat([sdpa_attention_forward(layer, *part, **options)[0] for part in parts], dim=1), None


transformers.AttentionInterface.register(_NAME, _attend)
transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)
