"""A model's output layer: its weight, and what its forward does to the logits."""

from typing import Any

import torch
from torch import Tensor

from opdkern.kernels.interface import MAX_VOCAB
from opdkern.ops import checks

# The settings through which transformers' models scale or cap their logits.
_MULTIPLIERS = ("logit_scale", "lm_head_multiplier", "output_multiplier")
_DIVISORS = ("logits_scaling", "logits_mup_width_multiplier")
_SOFTCAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap", "softcap")
# Families that multiply by `logits_scaling`, and one that has a setting but does not apply it to its logits.
_MULTIPLYING_FAMILIES = ("hyperclovax",)
_NOT_APPLIED = {"mpt": "logit_scale"}


class Head:
    """logits = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap), over the first `vocab_size` rows."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        scale: float | None = 1.0,
        softcap: float | None = None,
        vocab_size: int | None = None,
    ) -> None:
        checks.count("vocab_size", vocab_size)
        self._weight, self._bias = weight, bias
        self.scale = 1.0 if scale is None else checks.number("scale", scale, 0, above=True)
        self.softcap = None if softcap is None else checks.number("softcap", softcap, 0, above=True)
        self.vocab_size = vocab_size

    @staticmethod
    def of(model: torch.nn.Module, vocab_size: int | None = None) -> "Head":
        """The head of a transformers model. It reads the weight at each call, as FSDP2 and weight tying need."""
        return _ModelHead(model, vocab_size)

    @property
    def weight(self) -> Tensor:
        return self._weight

    @property
    def bias(self) -> Tensor | None:
        return self._bias


class _ModelHead(Head):
    def __init__(self, model: Any, vocab_size: int | None) -> None:
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module
        if not hasattr(model, "get_output_embeddings"):
            raise TypeError(f"Head.of needs a transformers model; got {type(model).__name__}. Use Head(weight, bias)")
        self._model = model
        layer = self._layer()
        if getattr(model.config, "is_encoder_decoder", False) or _has_layers_before(layer, model):
            raise ValueError(
                f"{type(model).__name__} is not a decoder with one linear layer between its states and its logits. "
                "Build a Head from its last layer, and pass that layer's inputs as the hidden states"
            )
        config = model.config.get_text_config()
        vocab_size = getattr(config, "unpadded_vocab_size", None) if vocab_size is None else vocab_size
        super().__init__(layer.weight, layer.bias, *_scale_and_softcap(config), vocab_size)
        # Held tensors would go stale, and keep a replaced head alive.
        del self._weight, self._bias

    def _layer(self) -> torch.nn.Linear:
        layer = self._model.get_output_embeddings()
        if layer is None:
            raise ValueError(f"{type(self._model).__name__} has no output layer; load it with AutoModelForCausalLM")
        # accelerate replaces forward only to move tensors between devices.
        patched = "forward" in layer.__dict__ and not hasattr(layer, "_hf_hook")
        hooked = layer._forward_hooks or layer._forward_pre_hooks
        if type(layer).forward is not torch.nn.Linear.forward or patched or hooked:
            raise ValueError(
                f"the model's head is a {type(layer).__module__}.{type(layer).__name__} with an adapter, a hook or a "
                "forward of its own, which the fused losses would skip. Merge or remove it, or leave the head out of "
                "the adapter's targets; under FSDP2, leave the head in the root module's group"
            )
        return layer

    @property
    def weight(self) -> Tensor:
        return self._layer().weight

    @property
    def bias(self) -> Tensor | None:
        return self._layer().bias


def _has_layers_before(layer: torch.nn.Linear, model: torch.nn.Module) -> bool:
    """Whether something beside the output layer, other than a backbone, makes vectors of its input's size."""
    parent = next(module for module in model.modules() if any(child is layer for child in module.children()))
    others = [child for child in parent.children() if child is not layer and not hasattr(child, "get_input_embeddings")]
    return any(getattr(part, "out_features", None) == layer.in_features for other in others for part in other.modules())


def _scale_and_softcap(config: Any) -> tuple[float, float | None]:
    def setting(name: str) -> Any:
        return None if _NOT_APPLIED.get(config.model_type) == name else getattr(config, name, None)

    scale = 1.0
    for name in _MULTIPLIERS:
        scale *= setting(name) or 1.0
    for name in _DIVISORS:
        scale *= (setting(name) or 1.0) ** (1 if config.model_type in _MULTIPLYING_FAMILIES else -1)
    return scale, next((setting(name) for name in _SOFTCAPS if setting(name)), None)


def checked_head(name: str, head: Head | Tensor, hidden_name: str, hidden: Tensor) -> Head:
    """A plain head whose tensors are read once and fit the hidden states."""
    if isinstance(head, Tensor):
        head = Head(head)
    if not isinstance(head, Head):
        raise TypeError(f"{name} must be a Head or a [vocabulary, width] weight; got {type(head).__name__}")
    weight, bias = head.weight, head.bias
    checks.floats(f"{name}'s weight", weight, hidden.device)
    if weight.dim() != 2 or hidden.shape[-1:] != weight.shape[1:] or not weight.numel():
        raise ValueError(
            f"{name}'s weight must be [vocabulary, width] and {hidden_name} [..., width], with neither size zero; "
            f"got {tuple(weight.shape)} and {tuple(hidden.shape)}"
        )
    if bias is not None:
        checks.floats(f"{name}'s bias", bias, hidden.device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"{name}'s bias must have shape ({len(weight)},); got {tuple(bias.shape)}")
    vocab = weight.shape[0] if head.vocab_size is None else head.vocab_size
    if vocab > min(weight.shape[0], MAX_VOCAB):
        raise ValueError(
            f"{name}'s vocab_size is {vocab}; its weight has {len(weight)} rows and the limit is {MAX_VOCAB}"
        )
    return Head(weight, bias, head.scale, head.softcap, vocab)
