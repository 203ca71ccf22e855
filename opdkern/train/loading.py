"""Load models from safetensors, and never their code."""

import os
from operator import attrgetter
from typing import Any

import torch
import transformers

from opdkern.rollout import LanguageModel
from opdkern.train.config import Config
from opdkern.train.placement import place_student, place_teacher
from opdkern.train.scale_config import MemoryConfig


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


def check_loading(config: Config) -> None:
    if config.teacher is None:
        config.refuse_changes(["memory.teacher"], "teacher is null")
    if config.lora.rank:
        config.refuse_changes(["memory.offload"], "lora.rank is set, which leaves little to offload")


def student_dtype(config: Config, dtype: torch.dtype) -> torch.dtype:
    """Weights that are trained stay fp32, adapters too: at a rate such as 1e-6, bf16 rounds an update away."""
    return dtype if config.lora.rank else torch.float32


def load_student(config: Config, vocab_size: int, device: torch.device, dtype: torch.dtype) -> LanguageModel:
    model = with_adapters(load_weights(config, "student", student_dtype(config, dtype)), config)
    return LanguageModel(model, vocab_size, dtype, lambda root: place_student(root, config.memory, device, dtype))


def load_frozen(config: Config, role: str, vocab_size: int, device: torch.device, dtype: torch.dtype) -> LanguageModel:
    """The model that the setting `role` names, for inference."""
    model = load_weights(config, role, dtype).requires_grad_(False)
    memory = config.memory if role == "teacher" else MemoryConfig()
    return LanguageModel(model, vocab_size, dtype, lambda root: place_teacher(root, memory, device, dtype))


def with_adapters(model: Any, config: Config) -> Any:
    """The model as it is trained: with the adapters that `lora.*` asks for, or as it is."""
    lora = config.lora
    if lora.rank is None:
        return model
    import peft

    targets = [name.strip() for name in lora.targets.split(",")] if lora.targets else []
    layers = [f".{name}" for name, _ in model.named_modules()]
    if unknown := [target for target in targets if not any(layer.endswith(f".{target}") for layer in layers)]:
        raise ValueError(f"lora.targets has {unknown[0]!r}, and {config.student} has no layer of that name")
    alpha: Any = lora.alpha or 2 * lora.rank
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM", r=lora.rank, lora_alpha=alpha, target_modules=targets or "all-linear"
    )
    torch.manual_seed(config.seed)  # all ranks must start from the same adapters
    return peft.get_peft_model(model, settings)
