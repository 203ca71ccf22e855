"""A vLLM server, spoken to in JSON and token ids."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from opdkern.rollout.endpoint import Endpoint, ServerError


class VLLMServer:
    """`endpoint` is the server's root. `model` picks one by its served name or its source; None takes the first."""

    def __init__(self, endpoint: Endpoint, model: str | None, concurrency: int) -> None:
        self.endpoint, self.concurrency = endpoint, concurrency

        def read(answer: Any) -> list[tuple[str, str, int]]:
            return [(entry["id"], entry["root"], entry["max_model_len"]) for entry in answer["data"]]

        served = self.request("/v1/models", None, read)
        if not (matching := [entry for entry in served if model is None or model in entry[:2]]):
            names = ", ".join(entry[0] for entry in served)
            raise self.error(
                f"it serves {names}, not {model}; if one is the same model, name it in teacher_server.model"
            )
        self.model, _, self.context = matching[0]

    def request[Result](
        self, path: str, body: dict[str, Any] | None, read: Callable[[Any], Result], hint: str = ""
    ) -> Result:
        """`read` of the answer to a POST, or to a GET if there is no body. `hint` follows an HTTP error."""
        import openai

        client = self.endpoint.client
        try:
            return read(
                client.get(path, cast_to=object) if body is None else client.post(path, cast_to=object, body=body)
            )
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError) as error:
            problem = f"{path}: {self.endpoint.problem(error) or 'the answer is not what vLLM gives'}"
            hinted = hint and isinstance(error, openai.APIStatusError)
            # Without its cause, whose text may hold the key.
            raise self.error(f"{problem}. {hint}" if hinted else problem) from None

    def complete[Result](self, ids: Sequence[int], fields: Mapping[str, Any], read: Callable[[Any], Result]) -> Result:
        """`read` of the one choice in a completion of these ids."""
        body = {"model": self.model, "prompt": list(ids), **fields}
        return self.request("/v1/completions", body, lambda answer: read(answer["choices"][0]))

    def each[Item, Result](self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """`work` on every item, `concurrency` at a time. A failure or Ctrl-C drops those that have not started."""
        pool = ThreadPoolExecutor(self.concurrency, thread_name_prefix=self.endpoint.section)
        try:
            return list(pool.map(work, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def error(self, problem: str) -> ServerError:
        return ServerError(f"the server at {self.endpoint.section}.url cannot be used: {problem}")
