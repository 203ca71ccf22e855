"""Choose the device and the compute type."""

import os

import torch


def choose_device(name: str) -> torch.device:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError(f"the trainer runs in one process, but WORLD_SIZE is {os.environ['WORLD_SIZE']}")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on how torch was built
        raise ValueError(f"device {name!r} cannot be used: {str(error).splitlines()[0][:200]}") from None


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    bf16 = _has_fast_bf16(device) if precision == "auto" else precision == "bf16"
    return torch.bfloat16 if bf16 else torch.float32


def _has_fast_bf16(device: torch.device) -> bool:
    # Emulated bf16 runs everywhere, but slower than fp32.
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
