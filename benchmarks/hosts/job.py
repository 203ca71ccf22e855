"""What a host is asked to train."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.real_states import REQUESTS, TOPICS

# A host calls this before its first step and after each one.
Tick = Callable[[], None]


@dataclass(frozen=True)
class Job:
    student: str
    teacher: str
    batch: int
    tokens: int
    dtype: str
    device: str
    steps: int

    def prompts(self, count: int) -> list[str]:
        texts = (text.format(topic) for topic, text in itertools.product(TOPICS, REQUESTS))
        return list(itertools.islice(itertools.cycle(texts), count))

    def load(self, name: str) -> Any:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(name, dtype=self.dtype, device_map=self.device)
