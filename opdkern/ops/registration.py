"""Registers an op with torch.library."""

from collections.abc import Callable
from typing import Any, get_type_hints

import torch
from torch import Tensor

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "int?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}


def schema_arguments(fields: type, prefix: str = "") -> list[str]:
    """A named tuple's fields as arguments of an op."""
    return [f"{_SCHEMA_TYPES[annotation]} {prefix}{name}" for name, annotation in get_type_hints(fields).items()]


def needs_dispatch(*tensors: Tensor | None) -> bool:
    """Whether a tracer or a tensor subclass must see an op. Otherwise a tiny one can save the dispatcher's time."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return True
    return any(type(tensor) is not Tensor for tensor in tensors if tensor is not None)


def register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """The op has no autograd of its own, so callers detach its inputs or wrap it in an autograd function.

    `custom_op` would do too, but adds overhead to every call and imports the compiler on the first.
    """
    # An op may wait for the device, which a CUDA graph cannot capture.
    torch.library.define(f"opdkern::{name}", schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    torch.library.impl(f"opdkern::{name}", "CompositeExplicitAutograd", run)
    torch.library.register_fake(f"opdkern::{name}", fake)
