"""From a response to the action that is played, and whether it kept the format."""

from __future__ import annotations

import re

_CJK = re.compile("[\u4e00-\u9fff]")


def first_block(text: str, tag: str) -> str | None:
    """The trimmed content of the first complete block; the tag's case is ignored."""
    match = re.search(f"<{tag}>(.*?)</{tag}>", text, re.DOTALL | re.IGNORECASE)
    return match[1].strip() if match else None


def parse_action(response: str, fallback_chars: int) -> tuple[str, bool]:
    """The lower-cased action block, or else the response's tail."""
    action = first_block(response, "action")
    if action is None:
        return response.lower()[-fallback_chars:], False
    return action.lower(), "<think>" in response and "</think>" in response and not _CJK.search(response)


def parse_search(response: str) -> tuple[str, bool]:
    """The first search block, or else the first answer block, with its tags."""
    for tag in ("search", "answer"):
        content = first_block(response, tag)
        if content is not None:
            return f"<{tag}>{content}</{tag}>", len(re.findall("<(?:search|answer)>", response, re.IGNORECASE)) == 1
    return "", False
