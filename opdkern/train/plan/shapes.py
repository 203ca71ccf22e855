"""A model without its weights, and the sizes that follow from its shapes."""

from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from opdkern.train.config import Config
from opdkern.train.loading import load_part, with_adapters
from opdkern.train.placement import layers_of, recompute_layers
from opdkern.train.plan.tracing import peak_bytes


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


class Shape:
    """The model that the setting `role` names, with weights of type `dtype`."""

    def __init__(self, config: Config, role: str, dtype: torch.dtype) -> None:
        self._fake, self.dtype = FakeTensorMode(allow_non_fake_inputs=True), dtype
        with torch.device("meta"):
            settings = load_part(transformers.AutoConfig, config, role)
            model: Any = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype).eval()
            with_adapters(model, config) if role == "student" else model.requires_grad_(False)
        self.weights = _count(model.parameters())
        self.trained = _count(weight for weight in model.parameters() if weight.requires_grad)
        self.head = model.get_output_embeddings().weight.shape
        layers = [_count(layer.parameters()) for layer in layers_of(model)]
        self.layer, self.outside_layers = max(layers), self.weights - sum(layers)
        if role == "student" and config.memory.activation_checkpointing:
            recompute_layers(model)
        self._backbone = model.base_model
        with self._fake:
            for module in self._backbone.modules():
                for held in (module._parameters, module._buffers):
                    held.update({name: _on_cpu(tensor) for name, tensor in held.items() if tensor is not None})

    def cache_bytes(self, dtype: torch.dtype) -> int:
        """Of keys and values, for each token."""
        config = self._backbone.config.get_text_config()
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return 2 * config.num_hidden_layers * heads * width * dtype.itemsize

    def pass_bytes(self, rows: int, length: int, dtype: torch.dtype, *, accumulates: bool) -> int:
        """The peak of forward and backward. It includes the gradients, unless it `accumulates` into ones that exist."""

        def run() -> None:
            ids = torch.zeros(rows, length, dtype=torch.long)
            # Given none, transformers would build a square mask, in case ids that it cannot read are packed.
            mask = torch.ones(1, 1, 1, length, dtype=torch.bool)
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
                hidden = self._backbone(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state
            hidden.sum().backward()

        with self._fake, torch.enable_grad():
            for weight in self._backbone.parameters():
                weight.grad = torch.empty_like(weight) if accumulates and weight.requires_grad else None
            return peak_bytes(run)


def _on_cpu(tensor: Tensor) -> Tensor:
    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return torch.nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else fake
