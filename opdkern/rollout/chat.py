"""Chat models as text in and text out, and the two that run in this process."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from opdkern.rollout import ranks
from opdkern.rollout.types import Sampler
from opdkern.tasks.encoding import PromptEncoder
from opdkern.tasks.prompts import Message, Prompt

CUT_OFF = "cut off at coach.max_tokens"


@dataclass(frozen=True)
class Reply:
    text: str = ""
    problem: str | None = None  # why the text is missing or incomplete
    answered: bool = True  # false if the request never got through, so that asking again may help

    @classmethod
    def failure(cls, problem: str) -> "Reply":
        return cls(problem=problem, answered=False)

    def as_future(self) -> "Future[Reply]":
        future: Future[Reply] = Future()
        future.set_result(self)
        return future


class ChatClient(Protocol):
    def submit(self, requests: Sequence[list[Message]]) -> list[Future[Reply]]:
        """One reply for each conversation. A request that fails gives a reply that says why."""

    def close(self) -> None:
        """Drop the requests that have not started."""


@dataclass
class LocalChat(ABC):
    """Answers before `submit` returns: it shares its device with the student, so a thread would gain nothing."""

    encoder: PromptEncoder
    max_prompt_tokens: int | None
    seed: int

    def submit(self, requests: Sequence[list[Message]]) -> list[Future[Reply]]:
        prompts = [Prompt(messages, ids=self.encoder(messages)) for messages in requests]
        limit = self.max_prompt_tokens
        fitting = {i: prompt for i, prompt in enumerate(prompts) if limit is None or len(prompt.ids) <= limit}
        # Seeded by the requests, so that replies depend neither on earlier calls nor on the student's generator.
        seed = random.Random(f"{self.seed}/{[prompt.ids for prompt in prompts]}").getrandbits(31)
        answers = ranks.spread(lambda share: self.generate(share, seed + ranks.index()), list(fitting.values()))
        replies = dict(zip(fitting, answers, strict=True))
        overlong = Reply.failure(f"the request is over {limit} tokens, the coach's context less coach.max_tokens")
        return [replies.get(index, overlong).as_future() for index in range(len(prompts))]

    @abstractmethod
    def generate(self, prompts: Sequence[Prompt], seed: int) -> list[Reply]: ...

    def close(self) -> None:  # noqa: B027
        pass


@dataclass
class TransformersChat(LocalChat):
    sampler: Sampler

    def generate(self, prompts: Sequence[Prompt], seed: int) -> list[Reply]:
        rollouts = self.sampler.sample(prompts, seed)
        return [Reply(r.text(self.encoder.tokenizer), None if r.stopped else CUT_OFF) for r in rollouts]


@dataclass
class VLLMChat(LocalChat):
    engine: Any  # a vllm.LLM
    temperature: float
    max_tokens: int

    def generate(self, prompts: Sequence[Prompt], seed: int) -> list[Reply]:
        from vllm import SamplingParams

        inputs = [{"prompt_token_ids": list(prompt.ids)} for prompt in prompts]
        options = [
            SamplingParams(temperature=self.temperature, max_tokens=self.max_tokens, seed=seed + index)
            for index in range(len(prompts))
        ]
        outputs = [result.outputs[0] for result in self.engine.generate(inputs, options, use_tqdm=False)]
        return [Reply(output.text, CUT_OFF if output.finish_reason == "length" else None) for output in outputs]
