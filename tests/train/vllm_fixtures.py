"""Models that a real vLLM can run, and the means to start its server."""

import os
import socket
import string
import subprocess
import sys
import time
from contextlib import contextmanager

from tiny_models import EOS, TOKENS, VOCAB, make_module, make_tokenizer, save

TAGS = ["<think>", "</think>", "<action>", "</action>", "left", "right"]
SMALL = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 25}
ENVIRONMENT = {
    "NO_PROXY": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def save_model(folder, family="qwen3", *, chat=True, **overrides):
    """Its generation settings ask for greedy sampling, which the trainer must overrule."""
    tokenizer = make_tokenizer(chat=chat, tokens=[*TOKENS[:4], *string.ascii_lowercase[:20], " ", "ab"])
    tokenizer.add_tokens(TAGS)
    assert len(tokenizer) == VOCAB
    sizes = {"head_dim": 32, "num_hidden_layers": 1, "max_position_embeddings": 512}
    module = make_module(family, **sizes | ({} if chat else {"eos_token_id": EOS}) | overrides)
    module.generation_config.update(do_sample=True, top_k=1, repetition_penalty=1.5)
    return save(folder, module, tokenizer)


@contextmanager
def real_server(model, log, **options):
    """Yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options |= SMALL | {"model": model, "host": "127.0.0.1", "port": port, "gpu_memory_utilization": 0.1}
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
    environment = os.environ | ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1"}
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *flags]
    with log.open("w") as output, subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process:
        try:
            while "Application startup complete" not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()
