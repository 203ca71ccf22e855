"""The pool's end of one worker process."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from .episode import Failure

_EXIT_SECONDS = 1.0
_LOG_TAIL_BYTES = 2000


class WorkerError(RuntimeError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class Process:
    """Requests travel over a socket of their own, so nothing that an environment prints can reach them."""

    def __init__(self, python: str | None) -> None:
        # Another interpreter must not see this one's packages.
        paths = [os.getcwd(), *([] if python else map(str, sys.path))]
        script = Path(__file__).with_name("worker.py")
        self._closed = False
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._channel, theirs = socket.socketpair()
        self._replies = self._channel.makefile("rb")
        with theirs:
            self._process = subprocess.Popen(
                [python or sys.executable, "-u", script, str(theirs.fileno()), *paths],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the trainer alone, and one signal ends the worker's children
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, timeout: float, method: str, *arguments: Any) -> Any:
        request = json.dumps([method, *arguments]).encode() + b"\n"
        self._log.seek(0)
        self._log.truncate()
        try:
            self._channel.settimeout(timeout)
            self._channel.sendall(request)
            reply = json.loads(self._replies.readline())
        except TimeoutError:
            raise self._lost("timeout", f"{method} took more than {timeout:g} s") from None
        except (OSError, ValueError):
            self.wait()
            code = self._process.returncode
            how = f"on signal {-code} ({signal.strsignal(-code)})" if code and code < 0 else f"with exit status {code}"
            raise self._lost("died", f"the worker ended {how} during {method}") from None
        except KeyboardInterrupt:
            self.close()  # the reply that is still to come would answer the wrong request
            raise
        if "cause" in reply:
            raise WorkerError(Failure("raised", reply["cause"], reply["detail"]))
        return reply["result"]

    def _lost(self, kind: str, cause: str) -> WorkerError:
        self._log.seek(max(0, self._log.tell() - _LOG_TAIL_BYTES))
        printed = self._log.read().decode(errors="replace")
        self.close()
        return WorkerError(Failure(kind, cause, printed))

    def hang_up(self) -> None:
        """Ask the worker to exit, and wake any thread that waits for its reply."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        for resource in (self._replies, self._channel, self._log):
            resource.close()
