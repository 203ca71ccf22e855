"""Attention over packed sequences, which skips the pairs that lie in different ones."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "opdkern_sdpa"
# Shorter sequences share a block of this many tokens, since a call has its own cost. The figure for GPUs is a guess.
_CPU_BLOCK, _GPU_BLOCK = 128, 1024
# Up to this many keys, torch's backward pass on a CPU is about twice as fast in fp32 as in bf16.
_FEW_KEYS = 256

Part = tuple[Tensor, Tensor, Tensor, Tensor | None]  # queries, keys, values, and a mask unless it is plainly causal


class Layout(Protocol):
    def parts(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Iterator[Part]:
        """Runs of queries, in order, each with what it may attend to."""


class Blocks:
    """Runs of whole sequences, each attended to by itself."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.sizes = group_sizes(lengths, device)
        self._masks: dict[Tensor, list[Tensor | None]] = {}

    def parts(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Iterator[Part]:
        if mask is None or mask.dtype != torch.bool:
            return iter([(query, key, value, mask)])
        queries, keys, values = (x.split(self.sizes, dim=2) for x in (query, key, value))
        return zip(queries, keys, values, self._cut(mask), strict=True)

    def _cut(self, mask: Tensor) -> list[Tensor | None]:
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


def group_sizes(lengths: Sequence[int], device: torch.device) -> list[int]:
    """The tokens in each block, where neighbours join until a block is full."""
    sizes: list[int] = []
    for length in lengths:
        if not sizes or sizes[-1] + length > (_CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK):
            sizes.append(0)
        sizes[-1] += length
    return sizes


def attend_in_blocks(module: Any) -> bool:
    """Has the model take a `Layout` as `blocks=` in its forward pass, and returns whether it can."""
    if module.config._attn_implementation == "sdpa" and module._supports_attention_backend:
        module.set_attn_implementation(_NAME)
    return module.config._attn_implementation == _NAME


def _attend(
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    blocks: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if blocks is None or options.get("position_bias") is not None:
        return sdpa_attention_forward(layer, query, key, value, mask, **options)
    outputs = [_attend_part(layer, *part, **options) for part in blocks.parts(query, key, value, mask)]
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0], None


def _attend_part(
    layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    if query.is_cpu and value.requires_grad and value.dtype == torch.bfloat16 and key.shape[2] <= _FEW_KEYS:
        with torch.autocast("cpu", enabled=False):
            return _attend_part(layer, query.float(), key.float(), value.float(), mask, **options).bfloat16()
    return sdpa_attention_forward(layer, query, key, value, mask, **options)[0]


transformers.AttentionInterface.register(_NAME, _attend)
transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)
