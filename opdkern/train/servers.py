"""From the settings to a connection with a vLLM server."""

import os
import sys
from importlib.util import find_spec

from opdkern.rollout.endpoint import Endpoint
from opdkern.rollout.vllm_server import VLLMServer
from opdkern.train.config import Config
from opdkern.train.serving_config import ServerConfig
from opdkern.train.vocabulary import Vocabulary


def connect(settings: ServerConfig, model: str | None, concurrency: int) -> VLLMServer:
    section = settings.prefix.removesuffix(".")
    require("openai", f"{section}.url", extra="coach")
    key = read_key(settings.key_variable, section) if settings.key_variable else None
    endpoint = Endpoint(root_of(settings.url), key, section, timeout=settings.timeout, retries=settings.retries)
    return VLLMServer(endpoint, model, concurrency)


def root_of(url: str | None) -> str:
    return (url or "").rstrip("/").removesuffix("/v1")


def longest_sequence(config: Config, vocabulary: Vocabulary, added: int = 0) -> int:
    """The most tokens of a prompt, with `added` more, and its response."""
    tokens = config.prompts.max_tokens + added + config.sampling.max_tokens
    return min(tokens, vocabulary.context or tokens)


def read_key(variable: str, section: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ValueError(f"the server needs a key: set the variable that {section}.key_variable names")
    return key


def require(package: str, user: str, extra: str) -> None:
    if package not in sys.modules and find_spec(package) is None:
        raise ValueError(f"{user} needs the {package} package: pip install 'opdkern[{extra}]'")
