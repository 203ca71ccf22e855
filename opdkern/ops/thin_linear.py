"""Linear layers for decoding on a CPU, where torch would repack each weight for every token."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from opdkern import kernels

_MOST_ROWS = 64  # up to here, reading the weight is much of a product's time


class _ThinLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight, count = self.weight, input.numel() // self.in_features
        if torch.is_grad_enabled() or not 0 < count <= _MOST_ROWS or input.dtype != weight.dtype:
            return super().forward(input)
        out = torch.empty(count, self.out_features, dtype=torch.float32, device=input.device)
        rows = input.reshape(count, -1).contiguous()
        kernels.select(input.device, input.dtype).matmul(rows, weight.T, out, add=False)
        return (out if self.bias is None else out.add_(self.bias)).to(input.dtype).view(*input.shape[:-1], -1)


def _gains(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or not layer.weight.is_cpu or not layer.weight.is_contiguous():
        return False
    backend = kernels.select(layer.weight.device, layer.weight.dtype)
    return backend.product_dtype == layer.weight.dtype


@contextlib.contextmanager
def fast_decoding(model: nn.Module) -> Iterator[None]:
    """Meanwhile, the model's plain layers use our product for a few rows without gradient, where there is one.

    They are put back, since the same model may go on to a loss, which refuses a head with a forward of its own.
    """
    layers = list(filter(_gains, model.modules()))
    for layer in layers:
        layer.__class__ = _ThinLinear
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear
