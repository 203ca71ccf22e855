"""Put a model on its device: whole, or sharded and offloaded by FSDP2."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from opdkern.rollout import ranks
from opdkern.rollout.model import Root
from opdkern.train.hardware import join_ranks
from opdkern.train.scale_config import MemoryConfig


def place_student(root: Root, memory: MemoryConfig, device: torch.device, dtype: torch.dtype) -> torch.device:
    if memory.activation_checkpointing:
        recompute_layers(root)
    if ranks.size() == 1 and not memory.offload:
        root.to(device)
    else:
        # Weights under adapters stay whole: sampler, teacher and reference all use that one copy.
        frozen = [weight for weight in root.parameters() if not weight.requires_grad]
        _shard(root, root, frozen, device, dtype, memory.offload)
    return device


def place_teacher(root: Root, memory: MemoryConfig, device: torch.device, dtype: torch.dtype) -> torch.device:
    model: Any = root.model
    if memory.teacher == "whole":
        root.to(device)
    else:
        # The losses read the head outside the teacher's forward pass, and it may be tied to the embedding.
        ends = [*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()]
        _shard(root, model.base_model, ends, device, dtype, memory.teacher == "offloaded")
    return device


def recompute_layers(model: nn.Module) -> None:
    # transformers' own switch acts only in training mode, which would turn dropout on.
    for layer in layers_of(model):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def layers_of(model: nn.Module) -> list[nn.Module]:
    if layers := [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]:
        return list(layers)
    raise ValueError("this model does not mark its layers, which sharding and activation checkpointing need")


def _shard(
    root: Root, top: nn.Module, whole: Collection[nn.Parameter], device: torch.device, dtype: torch.dtype, offload: bool
) -> None:
    """Each layer is gathered while it runs, and the rest of `top` while that does."""
    join_ranks(device)
    for tensor in (*whole, *root.buffers()):
        tensor.data = tensor.data.to(device)
    mesh = init_device_mesh(device.type, (ranks.size(),))
    for module in (*layers_of(top), top):
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy(),
            ignored_params=set(whole),
        )
