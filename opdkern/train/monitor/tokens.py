"""A few of a step's responses, token by token, for the report."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from opdkern.report.logs import Row, spread
from opdkern.rollout import Trace

_LONGEST_PIECE = 32  # tokens to wait for a character's last byte, which may never come


def token_rows(traces: Sequence[Trace], count: int, tokenizer: Any) -> Iterator[Row]:
    """Responses spread evenly from the highest mean advantage to the lowest."""
    signals = [(trace, values) for trace in traces if (values := _signal(trace)) is not None]
    signals.sort(key=lambda pair: -pair[1].nanmean().item())
    for trace, values in spread(signals, count):
        rollout = trace.rollout
        yield {
            "prompt": rollout.prompt.messages[-1]["content"],
            "stopped": rollout.stopped,
            "grade": rollout.grade,
            "signal": "teacher" if "raw_advantages" in trace.values else "reward",
            "pieces": pieces(rollout.response, tokenizer),
            "advantages": [round(value, 4) if math.isfinite(value) else None for value in values.tolist()],
        }


def pieces(ids: Sequence[int], tokenizer: Any) -> list[str]:
    """Each token's text. One that ends within a character has none, and the token that completes it has it all."""
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    texts, previous, start = [], 0, 0
    for end in range(1, len(ids) + 1):
        # Decoded after the piece before it, since some tokenizers drop the space that starts a text.
        text = decode(list(ids[previous:end]))
        if text.endswith("\ufffd") and end < len(ids) and end - start < _LONGEST_PIECE:
            texts.append("")
        else:
            texts.append(text[len(decode(list(ids[previous:start]))) :])
            previous, start = start, end
    return texts


def _signal(trace: Trace) -> Tensor | None:
    return trace.values.get("raw_advantages", trace.rollout.notes.get("advantages"))
