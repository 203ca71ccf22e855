"""Memory meters, and control of the C allocator. The CPU side needs Linux with glibc."""

import ctypes
import gc
import platform
from pathlib import Path

import torch

HAS_GLIBC = platform.libc_ver()[0] == "glibc"
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From malloc.h.


class ResidentMeter:
    """Peak resident memory above that at construction, whoever allocated it. Mapped files (code) do not count."""

    def __init__(self) -> None:
        self.restart()
        self.baseline = _proc_bytes("self/status", "RssAnon")

    def restart(self) -> None:
        """Forget earlier peaks. Memory that is still held goes on counting."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")

    def peak(self) -> int:
        mapped = _proc_bytes("self/status", "RssFile") + _proc_bytes("self/status", "RssShmem")
        return _proc_bytes("self/status", "VmHWM") - mapped - self.baseline


class CudaMeter:
    """The same for torch's CUDA allocator."""

    def __init__(self) -> None:
        self.restart()
        self.baseline = torch.cuda.memory_allocated()

    def restart(self) -> None:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated() - self.baseline


def hold_in_memory(model: torch.nn.Module) -> torch.nn.Module:
    """Weights that are still mapped from their files would not be counted."""
    for weight in model.parameters():
        weight.data = weight.data.clone()
    return model


def keep_freed_memory() -> None:
    """Have malloc reuse large blocks, which spares their page faults, like `MALLOC_MMAP_MAX_=0` without trimming."""
    if HAS_GLIBC:
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)


def limit_to_available_memory() -> None:
    """Make an allocation that cannot fit raise, before the machine starts to swap or kill."""
    import resource  # Windows has none.

    limit = _proc_bytes("self/status", "VmData") + _proc_bytes("meminfo", "MemAvailable")
    current, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if current == resource.RLIM_INFINITY or limit < current:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))


def _proc_bytes(file: str, field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc", file).read_text().splitlines())
    return int(fields[field].split()[0]) * 1024
