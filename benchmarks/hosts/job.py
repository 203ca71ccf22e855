"""What a host is asked to train."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.memory import hold_in_memory
from benchmarks.real_states import REQUESTS, TOPICS

# A host calls this before its first step and after each one.
Tick = Callable[[], None]
# The types of the student's weights and of all arithmetic.
PRECISIONS = {"bf16": ("bfloat16", "bfloat16"), "mixed": ("float32", "bfloat16"), "fp32": ("float32", "float32")}


@dataclass(frozen=True)
class Job:
    student: str
    teacher: str
    batch: int
    tokens: int
    precision: str  # one of PRECISIONS
    device: str
    steps: int
    checkpointing: bool = False  # of activations

    def prompts(self, count: int) -> list[str]:
        texts = (text.format(topic) for topic, text in itertools.product(TOPICS, REQUESTS))
        return list(itertools.islice(itertools.cycle(texts), count))

    @property
    def group_size(self) -> int:
        """GRPO's responses to one prompt."""
        return min(self.batch, 8)

    def load_student(self) -> Any:
        student = self._load(self.student, PRECISIONS[self.precision][0])
        if self.checkpointing:
            student.gradient_checkpointing_enable()
        return student

    def load_teacher(self) -> Any:
        return self._load(self.teacher, PRECISIONS[self.precision][1]).requires_grad_(False)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.precision == "mixed")

    def _load(self, name: str, dtype: str) -> Any:
        from transformers import AutoModelForCausalLM

        return hold_in_memory(AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=self.device))
