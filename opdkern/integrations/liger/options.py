"""What Liger's losses share: options that stay as attributes, and their checks."""

import warnings
from collections.abc import Collection
from typing import Any

import torch


class OptionsModule(torch.nn.Module):
    """A base for dataclasses, whose fields are then the constructor's arguments."""

    def __post_init__(self) -> None:
        super().__init__()
        # The results do not depend on it, so refusing it would break working code for nothing.
        if getattr(self, "chunk_size", None) != getattr(type(self), "chunk_size", None):
            warnings.warn(f"chunk_size={self.chunk_size} is not used: opdkern sizes its own chunks", stacklevel=4)

    def require_positive(self, *names: str) -> None:
        for name in names:
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive; got {getattr(self, name)}")

    def require_fraction(self, name: str) -> None:
        if not 0 <= getattr(self, name) <= 1:
            raise ValueError(f"{name} must be from 0 to 1; got {getattr(self, name)}")

    def require_choice(self, name: str, allowed: Collection[Any]) -> None:
        if getattr(self, name) not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {getattr(self, name)!r}")
