"""Chooses the back end for a device. Back ends are imported on first use, so that `import opdkern` needs only torch."""

import functools
import os

import torch

from opdkern.kernels.interface import Backend
from opdkern.kernels.portable import Portable

_BACKENDS = ("native", "triton", "portable")
_INSTRUCTION_SETS = ("baseline", "avx2", "avx512", "avx512_bf16")
_FP64 = Portable(torch.float64)


def _setting(name: str, allowed: tuple[str, ...]) -> str | None:
    value = os.environ.get(name) or None
    if value is not None and value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}; got {value!r}")
    return value


def _native(device_type: str, limit: str | None) -> tuple[Backend | None, str]:
    if device_type != "cpu":
        return None, "the C++ kernels run only on a CPU"
    try:
        from opdkern.kernels import native
    except ImportError as error:
        return None, f"the C++ kernels did not load ({error})"
    allowed = _INSTRUCTION_SETS[: _INSTRUCTION_SETS.index(limit) + 1] if limit else _INSTRUCTION_SETS
    backend = native.Native([name for name in allowed if name in native.INSTRUCTION_SETS][-1])
    source = f"the best up to OPDKERN_CPU={limit}" if limit else "the best that this processor has"
    products = {torch.bfloat16: "our bf16", torch.float32: "our fp32", None: "torch's fp32"}[backend.product_dtype]
    threads = "torch's threads" if native.THREADED else "one thread (built without OpenMP)"
    return backend, f"C++ kernels for {backend.instruction_set} ({source}), with {products} products, on {threads}"


def _triton(device_type: str) -> tuple[Backend | None, str]:
    interpreted = device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if device_type != "cuda" and not interpreted:
        return None, f"there are no tuned kernels for {device_type} tensors"
    if not interpreted and (torch.version.hip or torch.cuda.get_device_capability() < (8, 0)):
        return None, "the Triton back end needs an NVIDIA GPU of compute capability 8.0 or later"
    try:
        from opdkern.kernels import cuda
    except ImportError as error:
        return None, f"Triton did not load ({error})"
    if interpreted:
        return cuda.InterpretedTriton(), "Triton's interpreter, since TRITON_INTERPRET=1"
    return cuda.Triton(), "Triton kernels, with cuBLAS products"


@functools.cache
def _choose(device_type: str, forced: str | None, limit: str | None) -> tuple[Backend, str]:
    wanted = forced or ("native" if device_type == "cpu" else "triton")
    if wanted == "portable":
        return Portable(), "plain torch, since OPDKERN_BACKEND=portable"
    backend, reason = _native(device_type, limit) if wanted == "native" else _triton(device_type)
    if backend is not None:
        return backend, reason
    if forced:
        raise RuntimeError(f"OPDKERN_BACKEND={forced} cannot serve {device_type} tensors: {reason}")
    return Portable(), f"plain torch, since {reason}"


def _choice(device: torch.device) -> tuple[Backend, str]:
    return _choose(device.type, _setting("OPDKERN_BACKEND", _BACKENDS), _setting("OPDKERN_CPU", _INSTRUCTION_SETS))


def select(device: torch.device, dtype: torch.dtype) -> Backend:
    return _FP64 if dtype == torch.float64 else _choice(device)[0]


def explain(device: torch.device) -> str:
    """Which back end the device gets, and why."""
    backend, reason = _choice(device)
    return f"{backend.name}: {reason}"
