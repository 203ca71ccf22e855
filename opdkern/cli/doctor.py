"""`opdkern doctor`."""

import argparse
import platform
from collections.abc import Sequence
from importlib import metadata

import torch

import opdkern
from opdkern import kernels
from opdkern.cli import COMMANDS
from opdkern.kernels import credit


def run(argv: Sequence[str]) -> int:
    argparse.ArgumentParser(prog="opdkern doctor", description=COMMANDS["doctor"]).parse_args(argv)
    rows = {"opdkern": opdkern.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "transformers"):
        try:
            rows[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            rows[package] = "not installed"
    rows["platform"] = platform.platform()

    devices = {"cpu": f"{torch.get_num_threads()} threads"}
    devices |= {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    if torch.backends.mps.is_available():
        devices["mps"] = "Apple GPU"
    status = 0
    for device, description in devices.items():
        try:
            rows[device] = f"{description}; {kernels.explain(torch.device(device))}"
            if device != "cpu":
                rows[device] += f"; span credit by {credit.explain(torch.device(device))}"
        except (ValueError, RuntimeError) as error:  # a back end was forced that cannot run
            rows[device], status = f"{description}; error: {error}", 1
    if not torch.cuda.is_available():
        rows["cuda"] = "no device found" if torch.backends.cuda.is_built() else "not in this build of torch"
    print("\n".join(f"{name:<14}{value}" for name, value in rows.items()))
    return status
