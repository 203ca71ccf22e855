"""The settings of vLLM, as sampler and as teacher."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from opdkern.train.schema import Settings, setting

_BASE_URL = r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[^\s?#]*)?"


def check_address(prefix: str, url: str | None, key_variable: str | None, others: str = "") -> None:
    # Neither value is repeated in its message, in case it holds a key.
    if url is not None and not re.fullmatch(_BASE_URL, url):
        raise ValueError(f"{prefix}url must be {others}a base URL such as http://localhost:8000/v1, with no key")
    if key_variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", key_variable):
        raise ValueError(f"{prefix}key_variable must be a variable's name in capitals, not the key itself")


@dataclass(frozen=True, kw_only=True)
class ServerConfig(Settings):
    url: str | None = setting(None, "a vLLM server's base URL; null uses no server")
    key_variable: str | None = setting(None, "the environment variable that holds the server's key")
    timeout: float = setting(1800.0, "seconds to wait for each attempt at a request", above=0)
    retries: int = setting(2, "further attempts after an error or a timeout", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_address(self.prefix, self.url, self.key_variable)


@dataclass(frozen=True, kw_only=True)
class SamplerConfig(ServerConfig, Settings):
    prefix = "sampler."

    engine: Literal["transformers", "vllm"] = setting("transformers", "what samples in this process, without a url")
    memory: float = setting(0.4, "vllm only: its share of the device's memory while it samples", above=0)
    engine_options: dict[str, Any] = field(default_factory=dict, metadata={"help": "vllm only: arguments of vllm.LLM"})
    weights_folder: str | None = setting(None, "server only: a folder that it sees too; null is the temporary one")
    max_importance: float = setting(2.0, "cap on the weights that correct for vLLM's log-probs", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory >= 1:
            raise ValueError(f"sampler.memory is a share below 1, got {self.memory}")


@dataclass(frozen=True, kw_only=True)
class TeacherServerConfig(ServerConfig, Settings):
    prefix = "teacher_server."

    model: str | None = setting(None, "the teacher's name on the server; null is the setting teacher")
    concurrency: int = setting(32, "most requests in progress at once, from each rank", above=0)
    top_k: int = setting(20, "the teacher's likeliest tokens that a divergence is taken over", above=0)
    tail: Literal["bucket", "cut"] = setting("bucket", "count the other tokens as one, or leave them out as verl does")
    logprob_floor: float | None = setting(None, "cut only: raise both models' log-probs to this")
    max_loss: float | None = setting(None, "cut only: cap on a token's loss", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.logprob_floor is not None and self.logprob_floor >= 0:
            raise ValueError(f"teacher_server.logprob_floor must be below 0, got {self.logprob_floor}")


@dataclass(frozen=True, kw_only=True)
class ServingSections(Settings):
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
    teacher_server: TeacherServerConfig = field(default_factory=TeacherServerConfig)
