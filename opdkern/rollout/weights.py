"""Copy a model's weights, whether they are sharded or not, without copying more than is needed."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


class Outline:
    """A model's structure, noted before hooks and sharding change it."""

    def __init__(self, module: nn.Module) -> None:
        blanks = {id(weight): nn.Parameter(torch.empty(0), False) for weight in module.parameters()}
        self._module = copy.deepcopy(module, memo=blanks)

    def filled_from(self, module: nn.Module, convert: Callable[[Tensor], Tensor]) -> Any:
        """A plain model with `convert` of each of this one's weights, and the same buffers."""
        # With requires_grad: without it, `matmul` copies the whole head for each row of a strided input.
        memo: dict[int, Any] = {
            id(blank): nn.Parameter(convert(module.get_parameter(name)))
            for name, blank in self._module.named_parameters()
        }
        memo |= {id(blank): module.get_buffer(name) for name, blank in self._module.named_buffers()}
        return copy.deepcopy(self._module, memo=memo)


def whole(weight: Tensor, dtype: torch.dtype, device: torch.device, *, copy: bool = False) -> Tensor:
    """The weight in this type, gathered if it is sharded. It is shared where it can be, unless `copy` is set."""
    weight = weight.detach()
    if isinstance(weight, DTensor):
        # An offloaded shard has to be on its mesh's device to be gathered.
        weight = weight.to(weight.device_mesh.device_type, dtype).full_tensor()  # type: ignore[attr-defined]
    return weight.to(device, dtype, copy=copy)
