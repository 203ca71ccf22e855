"""From the `coach.*` settings to a chat client."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import transformers

from opdkern.methods.coach import Reviewer
from opdkern.rollout import LanguageModel, TransformersSampler
from opdkern.rollout.chat import ChatClient, Reply, TransformersChat, VLLMChat
from opdkern.rollout.chat_cache import read_replies
from opdkern.rollout.vllm_engine import start_llm
from opdkern.tasks.encoding import PromptEncoder
from opdkern.train.config import Config
from opdkern.train.hardware import choose_device, choose_dtype, launched_ranks
from opdkern.train.loading import load_frozen, load_part
from opdkern.train.pair import declared_stop_ids
from opdkern.train.servers import read_key, require

REPLIES = "replies.jsonl"
OPENAI_URL = "https://api.openai.com/v1"
_SERVER_ONLY = ["coach.request_options", "coach.key_variable", "coach.timeout", "coach.retries"]


def check_client(config: Config, reviewer: Reviewer) -> None:
    """Everything that can be checked before any weights load. A server gets one short request from `reviewer`."""
    coach = config.coach
    if coach.url is not None:
        config.refuse_changes(["coach.engine", "coach.engine_options", "coach.template_options"], "coach.url is set")
        if coach.model is None:
            raise ValueError("coach.model is required with coach.url: give the model's name on the server")
        if fixed := sorted(coach.request_options.keys() & {"model", "messages", "stream", "temperature", "n"}):
            raise ValueError(f"coach.request_options cannot set {fixed[0]}")
        require("openai", "coach.url", extra="coach")
        _key(config)
        if coach.replies is None:  # with an earlier run's replies, the server may never be needed
            with closing(open_client(config)) as client:
                request = reviewer.request([{"role": "user", "content": "Say hello."}], "Hello!", "- Greets.")
                if not (reply := client.submit([request])[0].result()).answered:
                    raise ValueError(f"the coach at {coach.url} failed a first request: {reply.problem}")
        return
    config.refuse_changes(_SERVER_ONLY, "coach.url is not set")
    if coach.engine == "vllm":
        if launched_ranks() > 1:
            raise ValueError("coach.engine vllm runs in one process; with several ranks, serve it and set coach.url")
        require("vllm", "coach.engine vllm", extra="vllm")
    else:
        config.refuse_changes(["coach.engine_options"], "coach.engine is transformers")
    _local_text(config)


def open_client(config: Config, initial_student: Callable[[], LanguageModel] | None = None) -> ChatClient:
    """`initial_student` spares a second copy of the weights where the student coaches itself."""
    coach = config.coach
    if coach.url is not None:
        from opdkern.rollout.chat_server import ServerChat

        # OpenAI's newer models refuse the old name, which some other servers still need.
        url, limit = (OPENAI_URL, "max_completion_tokens") if coach.url == "openai" else (coach.url, "max_tokens")
        body = {"model": coach.model, "temperature": coach.temperature, limit: coach.max_tokens} | coach.request_options
        return ServerChat(
            url, _key(config), body, concurrency=coach.concurrency, timeout=coach.timeout, retries=coach.retries
        )

    encoder, vocab_size, room = _local_text(config)
    if coach.engine == "vllm":
        options = {"max_num_seqs": coach.concurrency, **coach.engine_options}
        engine = start_llm(os.path.expanduser(coach.model or config.student), options, "coach.engine_options")
        room = engine.llm_engine.model_config.max_model_len - coach.max_tokens
        return VLLMChat(encoder, room, config.seed, engine, coach.temperature, coach.max_tokens)

    if coach.model is None and initial_student:
        model = initial_student()
    else:
        device = choose_device(config.device)
        dtype = choose_dtype(config.precision, device)
        model = load_frozen(config, _role(config), vocab_size, device, dtype)
    stop_ids = declared_stop_ids(model, encoder.tokenizer.eos_token_id)
    temperature = max(coach.temperature, 1e-4)  # as good as greedy, without dividing by zero
    sampler = TransformersSampler(model, stop_ids, coach.max_tokens, temperature, coach.concurrency)
    return TransformersChat(encoder, room, config.seed, sampler)


def identity(config: Config) -> list[Any]:
    """What decides a reply besides the request. A server's address does not, since ports and hosts come and go."""
    coach = config.coach
    path = Path(name := coach.model or config.student).expanduser()
    options = coach.request_options if coach.url else _template_options(config)
    return [str(path.resolve()) if path.exists() else name, coach.temperature, coach.max_tokens, options]


def earlier_replies(config: Config) -> dict[str, Reply]:
    if config.coach.replies is None:
        return {}
    path = Path(config.coach.replies).expanduser()
    if not (path := path / REPLIES if path.is_dir() else path).is_file():
        raise ValueError(f"coach.replies: {path} is not a file")
    return read_replies(path)


def _role(config: Config) -> str:
    return "coach.model" if config.coach.model else "student"


def _template_options(config: Config) -> dict[str, Any]:
    return ({} if config.coach.model else config.prompts.template_options) | config.coach.template_options


def _local_text(config: Config) -> tuple[PromptEncoder, int, int | None]:
    """A local coach's encoder, its number of real tokens, and the longest request that leaves room for a reply."""
    shape = load_part(transformers.AutoConfig, config, _role(config)).get_text_config()
    tokenizer = load_part(transformers.AutoTokenizer, config, _role(config))
    if not tokenizer.chat_template:
        raise ValueError(f"the coach {tokenizer.name_or_path} has no chat template; set coach.model to a chat model")
    context, reply = getattr(shape, "max_position_embeddings", None), config.coach.max_tokens
    if context and context <= reply:
        raise ValueError(f"coach.max_tokens is {reply}, which leaves no room for a request in a context of {context}")
    try:
        encoder = PromptEncoder(tokenizer, _template_options(config))
    except ValueError as error:
        raise ValueError(str(error).replace("prompts.", "coach.", 1)) from None
    return encoder, min(max(tokenizer.get_vocab().values()) + 1, shape.vocab_size), context and context - reply


def _key(config: Config) -> str | None:
    if named := config.coach.key_variable:
        return read_key(named, "coach")
    if config.coach.url != "openai":
        return None
    if not os.environ.get("OPENAI_API_KEY", "").strip():
        raise ValueError("the coach needs a key: set OPENAI_API_KEY in the environment")
    return read_key("OPENAI_API_KEY", "coach")
