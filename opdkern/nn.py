"""The losses as modules: options at construction, tensors at the call. A keyword at the call overrides its option."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from opdkern.ops.divergence import divergence, linear_divergence
from opdkern.ops.policy import linear_opd_loss, linear_policy_loss
from opdkern.ops.teacher_top_k import linear_top_k_divergence
from opdkern.ops.tokens import linear_logprobs, linear_token_loss


class _Loss(torch.nn.Module):
    function: ClassVar[Callable[..., Any]]
    _option_names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        cls._option_names = tuple(inspect.signature(cls.function).parameters)

    def __init__(self, **options: Any) -> None:
        super().__init__()
        for name in options:
            if name not in self._option_names:
                raise TypeError(f"{type(self).__name__} has no option {name!r}")
        self.options = options

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **{**self.options, **kwargs})

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


class LinearDivergence(_Loss):
    """`opdkern.linear_divergence`."""

    function = staticmethod(linear_divergence)


class LinearTopKDivergence(_Loss):
    """`opdkern.linear_top_k_divergence`."""

    function = staticmethod(linear_top_k_divergence)


class Divergence(_Loss):
    """`opdkern.divergence`."""

    function = staticmethod(divergence)


class LinearLogprobs(_Loss):
    """`opdkern.linear_logprobs`."""

    function = staticmethod(linear_logprobs)


class LinearTokenLoss(_Loss):
    """`opdkern.linear_token_loss`."""

    function = staticmethod(linear_token_loss)


class LinearPolicyLoss(_Loss):
    """`opdkern.linear_policy_loss`."""

    function = staticmethod(linear_policy_loss)


class LinearOPDLoss(_Loss):
    """`opdkern.linear_opd_loss`."""

    function = staticmethod(linear_opd_loss)
