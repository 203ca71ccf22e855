"""The requests that a worker answers."""

from __future__ import annotations

import json
import socket
import traceback
from random import Random
from typing import Any

from .protocol import Environment
from .registry import make_environment
from .session import Session


class Service:
    def start(self, name: str, options: dict[str, Any]) -> dict[str, Any]:
        self.name, self.options = name, options
        self.sessions: dict[int, Session] = {}
        self.idle: list[Environment] = []
        return {"max_turns": self._spare().max_turns}

    def _spare(self) -> Environment:
        if not self.idle:
            self.idle.append(make_environment(self.name, self.options))
        return self.idle[-1]

    def tasks(self, split: str) -> list[str]:
        tasks = list(self._spare().tasks(split))
        if not tasks:
            raise ValueError(f"{self.name} has no {split} tasks")
        if not all(isinstance(task, str) for task in tasks):
            raise TypeError(f"the tasks of {self.name} must be strings")
        return tasks

    def actions_agree(self, pairs: list[list[str]]) -> list[bool]:
        return [bool(self._spare().actions_agree(*pair)) for pair in pairs]

    def reset(self, slot: int, task: str) -> dict[str, Any]:
        if slot in self.sessions:
            self.idle.append(self.sessions.pop(slot).environment)
        self._spare()
        return self._keep(slot, Session(self.idle.pop(), task))

    def step(self, slot: int, response: str) -> list[Any]:
        session = self.sessions.pop(slot)
        return [*session.step(response), self._keep(slot, session)]

    def _keep(self, slot: int, session: Session) -> dict[str, Any]:
        """Only an instance that did not raise is kept, and reused for the slot's next episode."""
        state = session.state()
        self.sessions[slot] = session
        return state

    def demonstrate(self, slot: int, error_rate: float, seed: str) -> str:
        return self.sessions[slot].environment.demonstrate(error_rate, Random(seed))


def serve(channel: socket.socket) -> None:
    """Answer one line of JSON with another, until the pool hangs up."""
    service = Service()
    for line in channel.makefile("rb"):
        method, *arguments = json.loads(line)
        try:
            reply = json.dumps({"result": getattr(service, method)(*arguments)}, allow_nan=False)
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            reply = json.dumps({"cause": cause, "detail": traceback.format_exc()})
        channel.sendall(reply.encode() + b"\n")
