"""Argument checks. Each error names the argument and its value."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor


def choice(name: str, value: Any, allowed: Sequence[str | None]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}")


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> float:
    """A finite number from `low`, or from just `above` it, to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    value = float(value)
    if not (-math.inf < value < math.inf and (low < value if above else low <= value) and value <= high):
        limits = [f"{'above' if above else 'at least'} {low}"] if low > -math.inf else []
        limits += [f"at most {high}"] if high < math.inf else []
        raise ValueError(f"{name} must be {' and '.join(['finite', *limits])}; got {value!r}")
    return value


def count(name: str, value: Any, *, optional: bool = True) -> None:
    if not (optional and value is None) and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
        raise ValueError(f"{name} must be a positive integer{' or None' if optional else ''}; got {value!r}")


def unused(name: str, value: Any, default: Any, needs: str) -> None:
    """Refuses an option that could not act."""
    if isinstance(value, Tensor) or value != default:
        shown = "" if isinstance(value, Tensor) else f"={value!r}"
        raise ValueError(f"{name}{shown} has no effect without {needs}")


def tensor(name: str, value: Any, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if hasattr(value, "placements"):
        raise TypeError(
            f"{name} is sharded ({value.placements}), and the kernels need all of it. Under FSDP2, leave the head in "
            "the root module's group and call the loss inside that module's forward"
        )
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor; got a {'nested' if value.is_nested else value.layout} one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the student's states are on {device}")


def floats(name: str, value: Any, device: torch.device | None = None) -> None:
    tensor(name, value, device)
    if value.dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64; got {value.dtype}")


def ids(name: str, value: Any, device: torch.device | None = None) -> None:
    tensor(name, value, device)
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold integer ids; got {value.dtype}")


def per_token(name: str, value: Any, shape: torch.Size, device: torch.device) -> None:
    tensor(name, value, device)
    if value.shape != shape:
        raise ValueError(f"{name} must have one entry for each token, shape {tuple(shape)}; got {tuple(value.shape)}")
