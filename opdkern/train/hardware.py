"""Choose the device and the compute type, and meet the other ranks."""

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist

# A rank may wait for another through a whole batch of long responses.
_PATIENCE = timedelta(hours=3)


def launched_ranks() -> int:
    """How many processes `torchrun` started."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if launched_ranks() > 1:
        if name not in ("cuda", "cpu"):
            raise ValueError(f"device is {name!r}, but each rank picks its own: set it to auto, cuda or cpu")
        name = f"cuda:{os.environ['LOCAL_RANK']}" if name == "cuda" else name
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on how torch was built
        raise ValueError(f"device {name!r} cannot be used: {str(error).splitlines()[0][:200]}") from None


def join_ranks(device: torch.device) -> None:
    """Starts the process group: that of `torchrun`, or one of this process alone, which offloading needs."""
    if dist.is_initialized():
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if launched_ranks() > 1:
        dist.init_process_group(backend, timeout=_PATIENCE)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    bf16 = _has_fast_bf16(device) if precision == "auto" else precision == "bf16"
    return torch.bfloat16 if bf16 else torch.float32


def _has_fast_bf16(device: torch.device) -> bool:
    # Emulated bf16 runs everywhere, but slower than fp32.
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
