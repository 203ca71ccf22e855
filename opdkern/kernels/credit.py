"""Runs csrc/credit.h: as the CUDA kernel where that was built, and otherwise as the CPU loop."""

import functools
import importlib
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor


class CreditInputs(NamedTuple):
    """Contiguous, and in the order of the C++ struct, which describes them."""

    first_turn: Tensor
    first_token: Tensor
    tokens: Tensor
    gaps: Tensor
    advantages: Tensor
    residual: Tensor
    priority: Tensor | None
    threshold: Tensor | None
    distance: Tensor | None


class CreditSettings(NamedTuple):
    theta_min: float
    min_span: int
    max_span: int
    tau: float
    density_min: float
    density_max: float
    eta: float


class CreditOutputs(NamedTuple):
    token_advantages: Tensor
    evidence: Tensor
    span_share: Tensor
    turn_share: Tensor
    raw_density: Tensor
    density: Tensor
    turn_weight: Tensor
    cuts: Tensor

    @classmethod
    def empty(cls, inputs: CreditInputs) -> "CreditOutputs":
        per_turn = [inputs.gaps.new_empty(inputs.tokens.shape) for _ in cls._fields[1:-1]]
        return cls._make([torch.empty_like(inputs.gaps), *per_turn, torch.empty_like(inputs.tokens, dtype=torch.uint8)])


@functools.cache
def _cuda_module() -> ModuleType | None:
    try:
        return importlib.import_module("opdkern._cuda")
    except ImportError:
        return None


def _runs_on(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return device.type == "cpu"
    return _cuda_module() is not None and torch.cuda.get_device_capability(device) >= (8, 0)


def explain(device: torch.device) -> str:
    """How a device other than the CPU runs span credit."""
    if _runs_on(device):
        return "the CUDA kernel"
    return "the C++ loop, on a copy in CPU memory: the CUDA kernel needs nvcc at build time and compute capability 8.0"


def _arguments(inputs: CreditInputs, settings: CreditSettings, outputs: CreditOutputs) -> tuple[object, ...]:
    before, after = ([0 if tensor is None else tensor.data_ptr() for tensor in group] for group in (inputs, outputs))
    return len(inputs.advantages), before, tuple(settings), after


def span_credit(inputs: CreditInputs, settings: CreditSettings) -> CreditOutputs:
    device = inputs.gaps.device
    if not _runs_on(device):
        on_cpu = span_credit(
            CreditInputs._make(None if tensor is None else tensor.cpu() for tensor in inputs), settings
        )
        return CreditOutputs._make(tensor.to(device) for tensor in on_cpu)
    outputs = CreditOutputs.empty(inputs)
    arguments = _arguments(inputs, settings, outputs)
    if device.type == "cpu":
        importlib.import_module("opdkern._native").span_credit(arguments, torch.get_num_threads())
    elif module := _cuda_module():
        module.span_credit(arguments, device.index, torch.cuda.current_stream(device).cuda_stream)
    return outputs
