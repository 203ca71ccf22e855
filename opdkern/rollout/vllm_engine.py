"""vLLM as the student's sampler, in this process or as a server."""

import os
import random
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opdkern.rollout import ranks
from opdkern.rollout.model import LanguageModel
from opdkern.rollout.types import Rollout
from opdkern.rollout.vllm_server import VLLMServer
from opdkern.tasks.prompts import Prompt

Request = tuple[Sequence[int], Mapping[str, Any]]  # a prompt's ids, and the sampling parameters
Response = tuple[list[int], list[float]]  # the sampled ids, and their log-probs

# Left unsaid, a server takes these from the model's generation_config.json.
WHOLE_DISTRIBUTION = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_TENSORS_PER_FILE = 64


@dataclass
class VLLMEngine(ABC):
    """Its rollouts have the note `max_importance`, which tells the losses to correct for its log-probs."""

    student: LanguageModel
    stop_ids: Sequence[int]
    max_importance: float
    _awake: bool = field(default=False, init=False)

    def wake(self) -> None:
        if not self._awake:
            self._refresh()
            self._awake = True

    def sample(self, prompts: Sequence[Prompt], seed: int, *, max_tokens: int, temperature: float) -> list[Rollout]:
        assert self._awake
        padding = range(self.student.vocab_size, self.student.module.config.get_text_config().vocab_size)
        parameters = WHOLE_DISTRIBUTION | {
            "temperature": temperature,
            "max_tokens": max_tokens,
            "logprobs": 0,
            "ignore_eos": True,  # so that only our stop tokens count
            "stop_token_ids": list(self.stop_ids),
            "logit_bias": dict.fromkeys(padding, -100.0) or None,
        }
        # Requests with one seed and one prompt would get one response.
        seeds = random.Random(seed)
        responses = self._generate([(prompt.ids, parameters | {"seed": seeds.getrandbits(63)}) for prompt in prompts])
        return [
            Rollout(prompt, tuple(ids), ids[-1] in self.stop_ids).with_notes(
                sampler_logprobs=torch.tensor(logprobs), max_importance=torch.full((len(ids),), self.max_importance)
            )
            for prompt, (ids, logprobs) in zip(prompts, responses, strict=True)
        ]

    def sleep(self) -> None:
        self._awake = False

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _refresh(self) -> None:
        """Load the student's weights, and empty the prefix cache."""

    @abstractmethod
    def _generate(self, requests: Sequence[Request]) -> list[Response]: ...

    def _weights(self) -> dict[str, Tensor]:
        """Under the names of the model's checkpoint, which vLLM reads. A tied head is listed, or it would go stale."""
        from transformers.core_model_loading import revert_weight_conversion

        model = self.student.merged()
        return revert_weight_conversion(model, model.state_dict())


@dataclass
class InProcessEngine(VLLMEngine):
    """Each rank has its own, on the student's device. Asleep, it holds neither weights nor cache on a GPU."""

    llm: Any  # a vllm.LLM from `start_llm`

    def __post_init__(self) -> None:
        self._release()

    def sleep(self) -> None:
        if self._awake:
            self._release()
        super().sleep()

    def close(self) -> None:
        import vllm

        if not self._awake:  # it frees its memory as if that were still mapped
            torch.cuda.empty_cache()
            self.llm.wake_up()
        # Only what is vLLM's own: shutting the whole engine down would end the trainer's process group too.
        self.llm.llm_engine.model_executor.shutdown()
        vllm.distributed.destroy_model_parallel()

    def _release(self) -> None:
        self.llm.sleep(level=2)

    def _refresh(self) -> None:
        # vLLM cannot take what torch's allocator keeps. Its cache comes last, once our copy of the weights is gone.
        torch.cuda.empty_cache()
        self.llm.wake_up(tags=["weights"])
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(self._weights().items())})
        torch.cuda.empty_cache()
        self.llm.wake_up()
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept a prefix cache that comes from older weights")

    def _generate(self, requests: Sequence[Request]) -> list[Response]:
        from vllm import SamplingParams

        inputs = [{"prompt_token_ids": list(ids)} for ids, _ in requests]
        options = [SamplingParams(**parameters, detokenize=False) for _, parameters in requests]
        outputs = [result.outputs[0] for result in self.llm.generate(inputs, options, use_tqdm=False)]
        return [
            (
                list(out.token_ids),
                [step[token].logprob for token, step in zip(out.token_ids, out.logprobs, strict=True)],
            )
            for out in outputs
        ]


@dataclass
class ServerEngine(VLLMEngine):
    """Rank 0 hands over the weights as safetensors in `folder`, which the server must see under the same path."""

    server: VLLMServer
    folder: Path | None  # None is the system's temporary one

    def close(self) -> None:
        self.server.endpoint.client.close()

    def _refresh(self) -> None:
        weights = self._weights()
        ranks.on_first(lambda: self._push(weights))

    def _push(self, weights: Mapping[str, Tensor]) -> None:
        from safetensors.torch import save

        names = list(weights)
        with tempfile.TemporaryDirectory(prefix="opdkern-weights-", dir=self.folder) as folder:
            for start in range(0, len(names), _TENSORS_PER_FILE):
                # Copies, since the format cannot hold tied tensors.
                part = {
                    n: weights[n].contiguous().to("cpu", copy=True) for n in names[start : start + _TENSORS_PER_FILE]
                }
                Path(folder, f"{start:06}.safetensors").write_bytes(save(part))
            call = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
            self.server.request(
                "/collective_rpc", call, bool, "It must run the student, and see sampler.weights_folder"
            )
        reset_prefix_cache(self.server)

    def _generate(self, requests: Sequence[Request]) -> list[Response]:
        return self.server.each(lambda request: generate_on(self.server, *request), requests)


def reset_prefix_cache(server: VLLMServer) -> None:
    hint = "It must be started with VLLM_SERVER_DEV_MODE=1"
    if not server.request("/reset_prefix_cache", {}, lambda answer: answer["success"], hint):
        raise server.error("it cannot empty its prefix cache while it answers other requests")


def generate_on(server: VLLMServer, ids: Sequence[int], parameters: Mapping[str, Any]) -> Response:
    def read(choice: Any) -> Response:
        tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        if choice["finish_reason"] not in ("stop", "length") or not 0 < len(tokens) == len(logprobs):
            raise ValueError("an unfinished response")
        return tokens, logprobs

    return server.complete(ids, {**parameters, "return_token_ids": True, "return_tokens_as_token_ids": True}, read)


def start_llm(model: str, options: Mapping[str, Any], setting: str) -> Any:
    """A `vllm.LLM` whose worker is this very process, so that tensors reach it as they are."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    import vllm

    executor = "external_launcher" if ranks.size() > 1 else "uni"
    try:
        llm = vllm.LLM(model, **options, distributed_executor_backend=executor, trust_remote_code=False)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"vLLM cannot start {model}; check {setting}: {error}") from error
    # Once collected, or at exit, it would end the default process group, which is the trainer's.
    if finalizer := getattr(llm.llm_engine.engine_core, "_finalizer", None):
        finalizer.detach()
    return llm
