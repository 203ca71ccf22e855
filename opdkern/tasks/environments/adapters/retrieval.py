"""Passage retrievers for Search-QA. Each is built once per worker, and shared by its episodes."""

from __future__ import annotations

import json
import os
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol


class Retriever(Protocol):
    def search(self, query: str, count: int) -> list[str]: ...


def read_jsonl(path: str | Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of the file, after its place there for error messages."""
    with Path(path).expanduser().open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                row = None
                with suppress(ValueError):
                    row = json.loads(line)
                if not isinstance(row, dict):
                    raise ValueError(f"{path}, line {number} is not a JSON object")
                yield f"{path}, line {number}", row


def passage_text(place: str, document: dict[str, Any]) -> str:
    if isinstance(document.get("contents"), str):
        return document["contents"]
    if isinstance(document.get("text"), str):
        return f"{document.get('title') or ''}\n{document['text']}".strip()
    raise ValueError(f"{place}: a passage needs 'contents' or 'text'")


class ServerRetriever:
    """A client of Search-R1's retrieval server."""

    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"url must start with http:// or https://, got {url!r}")
        self.url = url
        self.search("test", 1)  # a wrong address should fail at start-up

    def search(self, query: str, count: int) -> list[str]:
        # Some versions of the server fail unless scores are requested.
        body = json.dumps({"queries": [query], "topk": count, "return_scores": True}).encode()
        request = urllib.request.Request(self.url, body, {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request) as reply:  # the pool's timeout bounds the wait
                return [passage_text(self.url, hit["document"]) for hit in json.load(reply)["result"][0]]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise RuntimeError(f"retrieval from {self.url} failed: {type(error).__name__}: {error}") from error


class BM25Retriever:
    """bm25s over a corpus file. With an index folder, workers map one saved copy instead of each building its own."""

    def __init__(self, corpus: str, index: str | None) -> None:
        import bm25s

        self.tokenize = bm25s.tokenize
        if index is None:
            self.bm25 = self._build(corpus)
            return
        source = Path(corpus).expanduser()
        saved = Path(index).expanduser() / f"{source.stem}-{source.stat().st_size}-{source.stat().st_mtime_ns}"
        if not saved.is_dir():
            saved.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=saved.parent) as scratch:
                self._build(corpus).save(f"{scratch}/index", show_progress=False)
                with suppress(OSError):  # another run may have finished first
                    os.rename(f"{scratch}/index", saved)
        self.bm25 = bm25s.BM25.load(saved, load_corpus=True, mmap=True, allow_pickle=False)

    def _build(self, corpus: str) -> Any:
        import bm25s

        passages = [passage_text(place, row) for place, row in read_jsonl(corpus)]
        if not passages:
            raise ValueError(f"the corpus {corpus} is empty")
        bm25 = bm25s.BM25(corpus=[{"text": passage} for passage in passages])
        bm25.index(self.tokenize(passages, show_progress=False), show_progress=False)
        return bm25

    def search(self, query: str, count: int) -> list[str]:
        words = self.tokenize(query, return_ids=False, show_progress=False)
        documents, scores = self.bm25.retrieve(words, k=min(count, len(self.bm25.corpus)), show_progress=False)
        return [document["text"] for document in documents[0][scores[0] > 0]]


@lru_cache(maxsize=1)
def open_retriever(corpus: str | None, index: str | None, url: str | None) -> Retriever:
    if corpus and not url:
        return BM25Retriever(corpus, index)
    if url and not corpus and not index:
        return ServerRetriever(url)
    raise ValueError("give either corpus (and perhaps index) for the built-in retriever, or url for a server")
