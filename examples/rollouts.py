"""What the language-model examples share: options, loading, sampling, and the hidden states of a response."""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTIONS = ["Why is the sky blue?", "How do bees make honey?", "What is a prime number?", "Why does ice float?"]


def parse_options(description: str | None, lr: float, **models: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    for name, default in {**models, "steps": 10, "lr": lr, "tokens": 24}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    torch.manual_seed(0)
    return parser.parse_args()


def load(name: str) -> Any:
    """In fp32, since small updates do not move bf16 weights."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(
        torch.accelerator.current_accelerator(True)
    )


def encode(name: str, context: list[dict[str, str]] | None = None) -> Any:
    """The questions in that model's chat template, each after the messages in `context`."""
    chats = [[*(context or []), {"role": "user", "content": question}] for question in QUESTIONS]
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    return prompts.to(torch.accelerator.current_accelerator(True) or "cpu")


def sample(model: Any, prompts: Any, max_tokens: int) -> tuple[Tensor, Tensor]:
    """Tokens from the model's whole distribution, and a mask that includes the closing token."""
    unfiltered = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    tokens = model.generate(**prompts, **unfiltered, max_new_tokens=max_tokens)[:, prompts.input_ids.shape[1] :]
    is_end = torch.isin(tokens, tokens.new_tensor(model.generation_config.eos_token_id)).long()
    return tokens, is_end.cumsum(1) - is_end == 0


def states(model: Any, prompts: Any, tokens: Tensor) -> Tensor:
    """The hidden states that predict `tokens`. The output layer does not run."""
    ids = torch.cat([prompts.input_ids, tokens], 1)
    attention = torch.cat([prompts.attention_mask, torch.ones_like(tokens)], 1)
    positions = (attention.cumsum(1) - 1).clamp(min=0)
    hidden = model.base_model(ids, attention_mask=attention, position_ids=positions, use_cache=False).last_hidden_state
    return hidden[:, -tokens.shape[1] - 1 : -1]
