"""Let Ctrl-C and SIGTERM stop a run only where its state is whole."""

import signal
import threading
from types import FrameType
from typing import Any

from opdkern.rollout import ranks


class Interrupts:
    """Ctrl-C raises `KeyboardInterrupt` and SIGTERM `SystemExit`: at once, or else at the next `allow`.

    It waits after `hold`, unless it is a second Ctrl-C, and whenever there are several ranks, which must stop together.
    """

    def __init__(self) -> None:
        self.agreed = False  # whether all ranks are stopping at the same point
        self._held = False
        self._received = 0
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            self._previous = {kind: signal.signal(kind, self._handle) for kind in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for kind, handler in self._previous.items():
            signal.signal(kind, handler)

    def hold(self) -> None:
        self._held = True

    def allow(self) -> None:
        """All ranks call this together."""
        self._held = False
        if received := max(ranks.gather(self._received)):
            self.agreed = True
            self._stop(received)

    def _handle(self, kind: int, _: FrameType | None) -> None:
        insists = kind == self._received == signal.SIGINT
        self._received = kind
        if ranks.size() == 1 and (insists or not self._held):
            self._stop(kind)

    def _stop(self, kind: int) -> None:
        self.hold()
        raise KeyboardInterrupt if kind == signal.SIGINT else SystemExit(128 + kind)
