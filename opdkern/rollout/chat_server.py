"""A chat model behind an OpenAI-compatible server."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import openai

from opdkern.rollout.chat import CUT_OFF, Reply
from opdkern.tasks.prompts import Message


class ServerChat:
    """Sends `concurrency` requests at a time, in the background. The official client backs off and retries."""

    def __init__(
        self, url: str, key: str | None, body: Mapping[str, Any], *, concurrency: int, timeout: float, retries: int
    ) -> None:
        self._key, self._body = key, dict(body)
        # Given no key, the client would send this server the one that is meant for OpenAI.
        self._client = openai.OpenAI(base_url=url, api_key=key or "none", timeout=timeout, max_retries=retries)
        self._pool = ThreadPoolExecutor(concurrency, thread_name_prefix="coach")

    def submit(self, requests: Sequence[list[Message]]) -> list[Future[Reply]]:
        return [self._pool.submit(self._ask, messages) for messages in requests]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._client.close()

    def _ask(self, messages: Any) -> Reply:
        try:
            completions = self._client.chat.completions
            return _read(completions.create(model=self._body["model"], messages=messages, extra_body=self._body))
        except openai.APITimeoutError:
            return Reply.failure("no reply within coach.timeout")
        except openai.APIConnectionError:
            return Reply.failure(f"cannot connect to {self._client.base_url}")
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            # The server's own words are left out, since they may quote a part of the key.
            return Reply.failure(f"HTTP {error.status_code}: access denied; check coach.key_variable and its key")
        except openai.APIStatusError as error:
            detail = str(error.body.get("message", error.body) if isinstance(error.body, dict) else error.body)
            detail = detail.replace(self._key, "[key]") if self._key else detail
            return Reply.failure(f"HTTP {error.status_code}: {' '.join(detail.split())[:300]}")
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError):
            return Reply.failure("the server's answer is not a chat completion; does coach.url end in /v1?")


def _read(completion: Any) -> Reply:
    """The client checks nothing in a server's answer, so this may raise for one of another shape."""
    choice = completion.choices[0]
    if choice.message.refusal or choice.finish_reason == "content_filter":
        return Reply(problem="the model refused")
    # JSON can carry half a surrogate pair, which a tokenizer rejects.
    text = (choice.message.content or "").encode(errors="replace").decode()
    return Reply(text, CUT_OFF if choice.finish_reason == "length" else None)
