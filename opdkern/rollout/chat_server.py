"""A chat model behind an OpenAI-compatible server."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import openai

from opdkern.rollout.chat import CUT_OFF, Reply
from opdkern.rollout.endpoint import Endpoint
from opdkern.tasks.prompts import Message


class ServerChat:
    """Sends `concurrency` requests at a time, in the background."""

    def __init__(
        self, url: str, key: str | None, body: Mapping[str, Any], *, concurrency: int, timeout: float, retries: int
    ) -> None:
        self._body = dict(body)
        self._endpoint = Endpoint(url, key, "coach", timeout=timeout, retries=retries)
        self._pool = ThreadPoolExecutor(concurrency, thread_name_prefix="coach")

    def submit(self, requests: Sequence[list[Message]]) -> list[Future[Reply]]:
        return [self._pool.submit(self._ask, messages) for messages in requests]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._endpoint.client.close()

    def _ask(self, messages: Any) -> Reply:
        try:
            completions = self._endpoint.client.chat.completions
            return _read(completions.create(model=self._body["model"], messages=messages, extra_body=self._body))
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError) as error:
            unreadable = "the server's answer is not a chat completion; does coach.url end in /v1?"
            return Reply.failure(self._endpoint.problem(error) or unreadable)


def _read(completion: Any) -> Reply:
    """The client checks nothing in a server's answer, so this may raise for one of another shape."""
    choice = completion.choices[0]
    if choice.message.refusal or choice.finish_reason == "content_filter":
        return Reply(problem="the model refused")
    # JSON can carry half a surrogate pair, which a tokenizer rejects.
    text = (choice.message.content or "").encode(errors="replace").decode()
    return Reply(text, CUT_OFF if choice.finish_reason == "length" else None)
