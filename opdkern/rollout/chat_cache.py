"""Keep a chat model's replies, so that no request is paid for twice."""

import hashlib
import json
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from opdkern.rollout import ranks
from opdkern.rollout.chat import ChatClient, Reply
from opdkern.tasks.prompts import Message

logger = logging.getLogger(__name__)


def read_replies(path: Path) -> dict[str, Reply]:
    """The replies of a file by key, without any line that a crash left torn."""
    replies, damaged = {}, 0
    with path.open("rb") as lines:
        for line in filter(bytes.strip, lines):
            try:
                row = json.loads(line)
                replies[row["key"]] = Reply(row["text"], row["problem"])
            except (ValueError, KeyError, TypeError):
                damaged += 1
    if damaged > 1 and not replies:
        raise ValueError(f"{path} is not a run's replies.jsonl")
    if damaged:
        logger.warning("Skipped %d damaged lines of %s.", damaged, path)
    return replies


class CachedChat:
    """Asks `client` once for each distinct request. `identity` is whatever else decides a reply, such as the model."""

    def __init__(self, client: ChatClient, identity: Any, earlier: dict[str, Reply]) -> None:
        self.client, self.identity = client, identity
        self.sent = 0
        self._replies = dict(earlier)
        self._waiting: dict[str, Future[Reply]] = {}
        self._path: Path | None = None
        self._lock = threading.Lock()

    def keep_in(self, path: Path) -> None:
        """Take the replies that this file has, and add the others to it, now and as they arrive."""
        kept = ranks.on_first(lambda: read_replies(path) if path.exists() else {})
        self._path = path if ranks.index() == 0 else None
        self._write({key: reply for key, reply in self._replies.items() if key not in kept})
        self._replies |= kept

    def submit(self, requests: Sequence[list[Message]]) -> list[Future[Reply]]:
        keys = [self._key(messages) for messages in requests]
        with self._lock:
            futures = {key: self._waiting[key] for key in keys if key in self._waiting}
            futures |= {key: self._replies[key].as_future() for key in keys if key in self._replies}
        new = {key: messages for key, messages in zip(keys, requests, strict=True) if key not in futures}
        self.sent += len(new)
        for key, future in zip(new, self.client.submit(list(new.values())), strict=True):
            futures[key] = self._waiting[key] = future
            future.add_done_callback(partial(self._keep, key))
        return [futures[key] for key in keys]

    def close(self) -> None:
        self.client.close()

    def _key(self, messages: list[Message]) -> str:
        return hashlib.sha256(json.dumps([self.identity, messages], sort_keys=True).encode()).hexdigest()

    def _keep(self, key: str, future: Future[Reply]) -> None:
        with self._lock:
            del self._waiting[key]
            if not future.cancelled() and (reply := future.result()).answered:
                self._replies[key] = reply
                self._write({key: reply})

    def _write(self, replies: dict[str, Reply]) -> None:
        if self._path is not None:
            with self._path.open("a", encoding="utf-8") as file:
                for key, reply in replies.items():
                    file.write(json.dumps({"key": key, "text": reply.text, "problem": reply.problem}) + "\n")
