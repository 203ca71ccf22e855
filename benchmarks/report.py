"""Turns a race's rows into verdicts and Markdown, and describes the machine that they came from."""

import contextlib
import importlib.metadata
import os
import platform
import re
import textwrap
from datetime import UTC, datetime
from pathlib import Path

import torch

from benchmarks.contenders import OURS
from benchmarks.losses import trained_fields
from benchmarks.measure import Row

# Logits rounded to bf16 stay inside the first; a different formula does not.
MAX_VALUE_ERROR = 0.02
MAX_OWN_GRADIENT_ERROR = 0.01


def problem(row: Row) -> str:
    """Why the row's figures cannot be taken at face value; empty if they can."""
    if row.failure:
        return textwrap.shorten(row.failure, 120).replace("|", "/")
    if row.value_error is not None and not row.value_error <= MAX_VALUE_ERROR:
        return "VALUE DISAGREES with the reference"
    if row.contender in OURS and not all(error <= MAX_OWN_GRADIENT_ERROR for error in row.gradient_errors):
        return "GRADIENT DISAGREES with the reference"
    return ""


def label(row: Row) -> str:
    return row.contender + (f", workspace of {row.max_workspace >> 20:,} MiB" if row.max_workspace else "")


def table(rows: list[Row]) -> str:
    """The rows of one loss at one token count."""
    gradients = trained_fields(rows[0].loss)
    own_seconds = next((row.seconds for row in rows if row.contender == "opdkern"), None)
    header = ["contender", "ms", "time / opdkern's", "extra MiB", "value error"]
    header += [f"{name} gradient error" for name in gradients]
    lines = [[*header, "note"], ["---", *["---:"] * (len(header) - 1), "---"]]
    for row in rows:
        errors = [row.value_error, *row.gradient_errors, *[None] * (len(gradients) - len(row.gradient_errors))]
        lines.append(
            [
                label(row),
                f"{row.seconds * 1e3:,.{1 if row.seconds > 0.01 else 3}f}" if row.seconds else "",
                f"{row.seconds / own_seconds:.2f}" if row.seconds and own_seconds else "",
                "" if row.extra_bytes is None else f"{row.extra_bytes / 2**20:,.0f}",
                *("" if error is None else f"{error:.3%}" for error in errors),
                problem(row),
            ]
        )
    body = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return f"### {rows[0].loss}, {rows[0].tokens:,} tokens\n\n{body}\n"


def environment(device: torch.device) -> dict[str, str]:
    found = {
        "date": datetime.now(UTC).date().isoformat(),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "threads": str(torch.get_num_threads()),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for package in ("opdkern", "triton", "liger-kernel", "trl"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found | {name: value for name, value in os.environ.items() if name.startswith("OPDKERN_")}


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{name[1] if name else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
