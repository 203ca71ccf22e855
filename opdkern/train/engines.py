"""From the settings to what samples from the student."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from opdkern.rollout import Engine, LanguageModel, LocalTeacher, StudentSampler, TransformersEngine, ranks
from opdkern.rollout.vllm_engine import InProcessEngine, ServerEngine, generate_on, reset_prefix_cache, start_llm
from opdkern.rollout.vllm_server import VLLMServer
from opdkern.tasks.prompts import Prompt
from opdkern.train.config import Config
from opdkern.train.hardware import choose_device, join_ranks, launched_ranks
from opdkern.train.servers import connect, longest_sequence, require, root_of
from opdkern.train.teachers import check_teacher
from opdkern.train.vocabulary import Vocabulary

_IN_PROCESS = ["sampler.memory", "sampler.engine_options"]
_SERVER = ["sampler.key_variable", "sampler.timeout", "sampler.retries", "sampler.weights_folder"]
# Arguments of vllm.LLM that the trainer relies on, or has a setting for.
_FIXED_OPTIONS = {
    "model",
    "logprobs_mode",
    "gpu_memory_utilization",
    "max_num_seqs",
    "distributed_executor_backend",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "trust_remote_code",
    "load_format",
}
_MAX_PADDING = 1024  # the most tokens that vLLM can be told to avoid
_MAX_TEMPERATURE = 2
_MAX_GAP = 0.5  # ten times what rounding to bf16 explains


def check_engine(config: Config) -> None:
    """Everything that can be checked before any weights load."""
    check_teacher(config)
    sampler = config.sampler
    if sampler.url is None:
        config.refuse_changes(_SERVER, "sampler.url is not set")
        if sampler.engine == "transformers":
            return config.refuse_changes([*_IN_PROCESS, "sampler.max_importance"], "sampler.engine is transformers")
    if config.sampling.temperature > _MAX_TEMPERATURE:
        raise ValueError(f"sampling.temperature is {config.sampling.temperature}, and vLLM allows {_MAX_TEMPERATURE}")
    if sampler.url is not None:
        return _check_server(config)
    if fixed := sorted(sampler.engine_options.keys() & _FIXED_OPTIONS):
        raise ValueError(f"sampler.engine_options cannot set {fixed[0]}")
    if launched_ranks() == 1 and choose_device(config.device).index:
        raise ValueError(f"device is {config.device}, but vLLM takes the first GPU: pick one with CUDA_VISIBLE_DEVICES")
    require("vllm", "sampler.engine vllm", extra="vllm")


def open_engine(config: Config, vocabulary: Vocabulary, student: LanguageModel, stop_ids: Sequence[int]) -> Engine:
    """The engine, asleep."""
    sampler = config.sampler
    if sampler.url is None and sampler.engine == "transformers":
        return TransformersEngine(student, stop_ids, config.sampling.batch_size)
    if (padding := student.module.config.get_text_config().vocab_size - student.vocab_size) > _MAX_PADDING:
        raise ValueError(f"the student's head has {padding} rows of padding, and vLLM can avoid {_MAX_PADDING}")

    engine: Engine
    if sampler.url is None:
        engine = in_process = InProcessEngine(student, stop_ids, sampler.max_importance, _start(config, student))
        context, remedy = in_process.llm.model_config.max_model_len, "sampler.memory"
    else:
        server = connect(sampler, None, config.sampling.batch_size)
        engine = ServerEngine(student, stop_ids, sampler.max_importance, server, _weights_folder(config))
        context, remedy = server.context, "the server's --max-model-len"
    try:
        if context < (needed := longest_sequence(config, vocabulary)):
            raise ValueError(
                f"vLLM has room for sequences of {context} tokens, but prompts.max_tokens and sampling.max_tokens "
                f"allow {needed}: lower them, or raise {remedy}"
            )
        _check_agreement(config, vocabulary, student, engine)
    except BaseException:
        engine.close()
        raise
    return engine


def _check_server(config: Config) -> None:
    config.refuse_changes(_IN_PROCESS, "sampler.url is set")
    for name, url in (("teacher_server.url", config.teacher_server.url), ("coach.url", config.coach.url)):
        if root_of(url) == root_of(config.sampler.url):
            raise ValueError(f"sampler.url and {name} are one server, whose weights the student's would replace")
    if (folder := _weights_folder(config)) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"sampler.weights_folder {config.sampler.weights_folder!r} is not a folder to write to")
    server = connect(config.sampler, None, 1)
    with server.endpoint.client:
        # One rank's trial request would keep another from emptying the cache.
        if int(os.environ.get("RANK", "0")) == 0:
            _try_server(server)


def _try_server(server: VLLMServer) -> None:
    # The only token allowed is certain, unless log-probs are reported from before any sampling parameter acts.
    _, logprobs = generate_on(server, [0], {"max_tokens": 1, "temperature": 1, "logprobs": 0, "allowed_token_ids": [0]})
    if abs(logprobs[0]) > 1e-4:
        raise server.error("start it with --logprobs-mode processed_logprobs, so that log-probs follow the temperature")
    reset_prefix_cache(server)


def _weights_folder(config: Config) -> Path | None:
    return Path(config.sampler.weights_folder).expanduser().absolute() if config.sampler.weights_folder else None


def _start(config: Config, student: LanguageModel) -> object:
    options = {
        "dtype": student.dtype,
        "load_format": "dummy",  # the first wake brings the weights
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "max_model_len": -1,  # as long as the model and the memory allow
        "max_num_seqs": config.sampling.batch_size,
        "gpu_memory_utilization": config.sampler.memory,
        "enable_sleep_mode": student.device.type == "cuda",
    }
    join_ranks(student.device)  # or vLLM would start a process group of its own
    return start_llm(
        str(student.module.name_or_path), options | config.sampler.engine_options, "sampler.engine_options"
    )


def _check_agreement(config: Config, vocabulary: Vocabulary, student: LanguageModel, engine: Engine) -> None:
    """vLLM only warns of a weight that it did not load, so compare a few of its samples with our log-probs."""
    prompt = Prompt([], ids=vocabulary.encoder([{"role": "user", "content": "Tell me a story."}])[:64])
    sampler = StudentSampler(engine, min(8, config.sampling.max_tokens), 1.0)
    rollouts = sampler.sample([prompt] * 4 * ranks.size(), config.seed)
    engine.sleep()
    ours = torch.cat(LocalTeacher(student, config.micro_batch_tokens).logprobs(rollouts, 1.0))
    gap = (ours - torch.cat([rollout.notes["sampler_logprobs"] for rollout in rollouts])).abs().mean()
    if not gap <= _MAX_GAP:
        raise ValueError(
            f"vLLM does not reproduce the student: with the same weights, log-probs differ by {gap:.2f} on average"
        )
