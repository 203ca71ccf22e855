"""Load models from safetensors, and never their code."""

import os
from operator import attrgetter
from typing import Any

import torch
import transformers

from opdkern.rollout import LanguageModel
from opdkern.train.config import Config


def load_part(loader: Any, config: Config, role: str, **options: Any) -> Any:
    """`from_pretrained` on the model that the setting `role` names."""
    name = attrgetter(role)(config)
    try:
        return loader.from_pretrained(os.path.expanduser(name), trust_remote_code=False, **options)
    except Exception as error:  # the Hub client, tokenizers and safetensors each raise their own
        raise ValueError(f"{role} {name!r} cannot be loaded: {error}") from error


def load_weights(config: Config, role: str, dtype: torch.dtype) -> Any:
    module, report = load_part(
        transformers.AutoModelForCausalLM, config, role, dtype=dtype, use_safetensors=True, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{role} {attrgetter(role)(config)!r} lacks {len(missing)} weights, such as {missing[0]}")
    return module


def load_student(config: Config, vocab_size: int, device: torch.device, dtype: torch.dtype) -> LanguageModel:
    # The student's weights stay fp32: at a rate such as 1e-6, an update is lost in bf16's rounding.
    return LanguageModel(load_weights(config, "student", torch.float32).to(device), vocab_size, dtype)


def load_frozen(config: Config, role: str, vocab_size: int, device: torch.device, dtype: torch.dtype) -> LanguageModel:
    """The model that the setting `role` names, for inference."""
    return LanguageModel(load_weights(config, role, dtype).requires_grad_(False).to(device), vocab_size, dtype)
