"""Turn prompts into the token ids that sampler, student and teacher all read."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jinja2

from opdkern.tasks.prompts import Message, Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptEncoder:
    """Applies the tokenizer's chat template. Without one, a prompt is text to be continued."""

    tokenizer: PreTrainedTokenizerBase
    template_options: Mapping[str, Any]

    def __post_init__(self) -> None:
        for name in self.template_options:
            if name not in str(self.tokenizer.chat_template or ""):
                raise ValueError(f"prompts.template_options has {name!r}, which the chat template in use never reads")

    def __call__(self, messages: list[Message]) -> tuple[int, ...]:
        if self.tokenizer.chat_template:
            encoded: Any = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=True, **self.template_options
            )
            return tuple(encoded["input_ids"])
        if len(messages) > 1:
            raise ValueError("a conversation of several messages needs a chat template, and none is in use")
        return tuple(self.tokenizer.encode(messages[0]["content"]))


def encode_prompts(
    prompts: Sequence[Prompt], encoder: PromptEncoder, *, vocab_size: int, max_tokens: int, drop_overlong: bool
) -> list[Prompt]:
    """Fill in each prompt's ids. A prompt is never cut, since that would change the question."""
    encoded = []
    for prompt in prompts:
        try:
            ids = encoder(prompt.messages)
        except (ValueError, jinja2.TemplateError) as error:
            raise ValueError(f"{prompt.place}: {error}") from None
        if not ids:
            raise ValueError(f"{prompt.place}: the prompt encodes to no tokens")
        if max(ids) >= vocab_size:
            raise ValueError(f"{prompt.place}: token id {max(ids)} is outside the models' {vocab_size} shared tokens")
        if len(ids) <= max_tokens:
            encoded.append(replace(prompt, ids=ids))
        elif not drop_overlong:
            raise ValueError(
                f"{prompt.place}: the prompt has {len(ids)} tokens and the limit is {max_tokens} (prompts.max_tokens, "
                "or the models' context less sampling.max_tokens); raise it, or set prompts.overlong to drop"
            )
    if len(encoded) < len(prompts):
        logger.warning(
            "Dropped %d of %d prompts: over %d tokens.", len(prompts) - len(encoded), len(prompts), max_tokens
        )
    return encoded
