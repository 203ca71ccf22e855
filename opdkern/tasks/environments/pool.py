"""Batches of episodes, stepped concurrently by a few worker processes."""

from __future__ import annotations

import json
import os
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .episode import Episode, Failure, Turn
from .process import Process, WorkerError
from .registry import check_range


class EnvironmentPool:
    """Episode i of a batch lives in worker i % workers. Construction checks the name and options in a first worker."""

    def __init__(
        self,
        name: str,
        options: Mapping[str, Any] | None = None,
        *,
        workers: int = 8,
        python: str | None = None,
        timeout: float = 60.0,
        start_timeout: float = 600.0,
    ) -> None:
        check_range("workers", workers, 1)
        check_range("timeout", timeout, 0.001)
        check_range("start_timeout", start_timeout, 0.001)
        self._python = python and shutil.which(os.path.expanduser(python))
        if python is not None and not self._python:
            raise ValueError(f"python must name an interpreter, but {python!r} is not an executable")
        self._name, self._timeout, self._start_timeout = name, timeout, start_timeout
        self._options = json.loads(json.dumps(dict(options or {}), default=os.fspath))
        self._processes: list[Process | None] = [None] * workers
        self._threads = ThreadPoolExecutor(workers)
        self._spawning = threading.Lock()
        self._closed = False
        self._slots: dict[Episode, int] = {}
        self._homes: dict[Episode, Process] = {}
        try:
            self._process(0)
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerError):
                raise ValueError(f"environment {name!r} did not start: {error}") from None
            raise

    def tasks(self, split: str) -> list[str]:
        """The task ids of "train" or "eval"."""
        if split not in ("train", "eval"):
            raise ValueError(f"split must be 'train' or 'eval', got {split!r}")
        return self._process(0).call(self._start_timeout, "tasks", split)

    def reset(self, tasks: Sequence[str]) -> list[Episode]:
        """Start one episode per task, in place of the last batch. Repeat a task to get siblings."""
        episodes = [Episode(task) for task in tasks]
        self._slots, self._homes = {episode: slot for slot, episode in enumerate(episodes)}, {}
        self._each(episodes, lambda process, episode: vars(episode).update(self._replay(process, episode)))
        openings: dict[str, str] = {}
        for episode in episodes:
            if not episode.failure and openings.setdefault(episode.task, episode.message) != episode.message:
                _fail(episode, Failure("diverged", "reset() gave one task different first observations", episode.task))
        return episodes

    def step(self, episodes: Sequence[Episode], responses: Sequence[str]) -> None:
        """Play one response in each episode, and update the episodes in place."""
        response_of = dict(zip(episodes, responses, strict=True))

        def play(process: Process, episode: Episode) -> None:
            response = response_of[episode]
            action, valid, state = self._resume(process, episode, "step", response)
            episode.turns.append(Turn(episode.message, episode.skills, response, action, valid))
            vars(episode).update(state)

        self._each(episodes, play)

    def demonstrate(self, episodes: Sequence[Episode], error_rate: float = 0.0, seed: int = 0) -> list[str]:
        """The scripted player's next responses. `error_rate` is its chance of acting at random."""
        check_range("error_rate", error_rate, 0, 1)
        self._check_running(episodes)
        responses = []
        for episode in episodes:
            slot = self._slots[episode]
            draw = f"{seed} {slot} {episode.task} {len(episode.turns)}"
            process = self._process(slot % len(self._processes))
            responses.append(self._resume(process, episode, "demonstrate", error_rate, draw))
        return responses

    def actions_agree(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        """The environment's own rule of the action filter, for each (teacher's, student's) action."""
        return self._process(0).call(self._timeout, "actions_agree", list(pairs))

    def close(self) -> None:
        with self._spawning:
            self._closed = True
        processes = [process for process in self._processes if process]
        for process in processes:
            process.hang_up()
        self._threads.shutdown(cancel_futures=True)
        for process in processes:
            process.wait()
            process.close()

    def __enter__(self) -> EnvironmentPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _process(self, worker: int) -> Process:
        """The worker's process, started or replaced if need be."""
        with self._spawning:
            if self._closed:
                raise RuntimeError("the environment pool is closed")
            process = self._processes[worker]
            if process:
                if process.alive:
                    return process
                process.close()
            process = self._processes[worker] = Process(self._python)
        try:
            self.max_turns: int = process.call(self._start_timeout, "start", self._name, self._options)["max_turns"]
        except WorkerError:
            process.close()
            raise
        return process

    def _check_running(self, episodes: Sequence[Episode]) -> None:
        if len(set(episodes)) < len(episodes) or any(e.done or e not in self._slots for e in episodes):
            raise ValueError("pass only unfinished episodes of the latest reset(), each once")

    def _each(self, episodes: Sequence[Episode], job: Callable[[Process, Episode], None]) -> None:
        """A worker gets one request at a time, so a hang or a crash has one culprit."""
        self._check_running(episodes)

        def work(worker: int) -> None:
            queue = [episode for episode in episodes if self._slots[episode] % len(self._processes) == worker]
            for position, episode in enumerate(queue):
                process = None
                try:
                    process = self._process(worker)
                    job(process, episode)
                except WorkerError as error:
                    # A start that failed would fail again, perhaps slowly, for the rest of the queue.
                    for lost in [episode] if process else queue[position:]:
                        _fail(lost, error.failure)
                    if not process:
                        return

        try:
            list(self._threads.map(work, range(len(self._processes))))
        except BaseException:
            self.close()  # on Ctrl-C, threads still waiting for a worker would keep the interpreter alive
            raise

    def _replay(self, process: Process, episode: Episode) -> dict[str, Any]:
        """Bring the episode to its current turn in this process."""
        slot = self._slots[episode]
        state = process.call(self._timeout, "reset", slot, episode.task)
        for turn in episode.turns:
            _expect(state, turn.message)
            *_, state = process.call(self._timeout, "step", slot, turn.response)
        self._homes[episode] = process
        return state

    def _resume(self, process: Process, episode: Episode, method: str, *arguments: Any) -> Any:
        """Call a method of the episode, first rebuilding it if another episode took its worker down."""
        if self._homes[episode] is not process:
            _expect(self._replay(process, episode), episode.message)
        return process.call(self._timeout, method, self._slots[episode], *arguments)


def _expect(state: Mapping[str, Any], message: str) -> None:
    if state["message"] != message:
        raise WorkerError(Failure("diverged", "the episode's worker was lost, and its replay went differently"))


def _fail(episode: Episode, failure: Failure) -> None:
    episode.failure, episode.done, episode.message, episode.skills = failure, True, "", ""
