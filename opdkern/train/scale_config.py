"""The settings of memory and checkpoints."""

from dataclasses import dataclass, field
from typing import Literal

from opdkern.train.schema import Settings, setting


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Settings):
    prefix = "lora."

    rank: int | None = setting(None, "train adapters of this rank; null trains all weights", above=0)
    alpha: float | None = setting(None, "adapters are scaled by alpha / rank; null is twice the rank", above=0)
    targets: str | None = setting(None, "layer names, with commas between; null is every linear layer but the head")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("alpha", "targets"):
            if self.rank is None and getattr(self, name) is not None:
                raise ValueError(f"lora.{name} is {getattr(self, name)!r}, but it acts only when lora.rank is set")


@dataclass(frozen=True, kw_only=True)
class MemoryConfig(Settings):
    prefix = "memory."

    activation_checkpointing: bool = setting(False, "keep only each layer's input, and run it again in backward")
    offload: bool = setting(False, "keep the student's weights, gradients and optimiser on the CPU")
    teacher: Literal["whole", "sharded", "offloaded"] = setting(
        "whole", "the teacher's layers: on each device, split between the ranks, or split and on the CPU"
    )


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Settings):
    prefix = "checkpoint."

    every: int = setting(50, "steps between checkpoints, besides the one at any stop", above=0)
    keep: int = setting(2, "how many of the latest to keep; 0 writes none", at_least=0)


@dataclass(frozen=True, kw_only=True)
class ScaleSections(Settings):
    lora: LoraConfig = field(default_factory=LoraConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
