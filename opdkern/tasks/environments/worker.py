"""A worker's entry point, run as a script: `python worker.py CHANNEL_FD [IMPORT_PATH...]`."""

import os
import signal
import socket
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType


def end_with_parent(channel: socket.socket) -> None:
    """Kill this process group when the pool's end of stdin closes, however the trainer ended.

    A process watches, as a thread could not run while native code hangs with the interpreter's lock.
    """
    if os.fork() == 0:
        channel.close()
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    end_with_parent(channel)
    here = Path(__file__).resolve().parent
    sys.path[:] = [*sys.argv[2:], *(path for path in sys.path if Path(path) != here)]
    # Empty parent packages: the real ones import torch, and this interpreter may have neither.
    for name, folder in (("opdkern", here.parents[1]), ("opdkern.tasks", here.parent)):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    import_module("opdkern.tasks.environments.service").serve(channel)


if __name__ == "__main__":
    main()
