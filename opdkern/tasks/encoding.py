"""Turn prompts into the token ids that sampler, student and teacher all read."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jinja2

from opdkern.tasks.prompts import Message, Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

# A Unicode noncharacter, which is reserved for such use inside a program.
_BREAK = "\ufdd0"


@dataclass(frozen=True)
class PromptEncoder:
    """Applies the tokenizer's chat template. Without one, a prompt is text to be continued, markers and all."""

    tokenizer: PreTrainedTokenizerBase
    template_options: Mapping[str, Any]

    def __post_init__(self) -> None:
        for name in self.template_options:
            if name not in str(self.tokenizer.chat_template or ""):
                raise ValueError(f"prompts.template_options has {name!r}, which the chat template in use never reads")

    def __call__(self, messages: list[Message]) -> tuple[int, ...]:
        if self.tokenizer.chat_template:
            # Encoding the two sides of a break apart keeps a marker inside a message from becoming its token.
            messages = [
                message | {"content": self._markers.sub(_with_break, message["content"])} for message in messages
            ]
            text: Any = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **self.template_options
            )
            return self._encode_pieces(text)
        if len(messages) > 1:
            raise ValueError("a conversation of several messages needs a chat template, and none is in use")
        return tuple(self.tokenizer.encode(messages[0]["content"]))

    def text(self, text: str) -> tuple[int, ...]:
        """Text outside any template, with its markers as text too."""
        return self._encode_pieces(self._markers.sub(_with_break, text))

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """Matches the first character of each special token, and of each other added token that delimits a turn."""
        template, tokens = str(self.tokenizer.chat_template), self.tokenizer.added_tokens_decoder.values()
        markers = [t.content for t in tokens if t.special or (t.content in template and "think" not in t.content)]
        starts = "|".join(re.escape(marker) for marker in markers if len(marker.strip()) > 1)
        return re.compile(f"(?={starts or '(?!)'}).", re.DOTALL)

    def _encode_pieces(self, text: str) -> tuple[int, ...]:
        pieces = self.tokenizer(text.split(_BREAK), add_special_tokens=False)["input_ids"]
        return tuple(token for piece in pieces for token in piece)


def _with_break(match: re.Match[str]) -> str:
    return match[0] + _BREAK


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
