"""Linear layers for decoding on a CPU, where torch would repack each weight for every token."""

import torch
from torch import Tensor, nn

from opdkern import kernels

_MOST_ROWS = 64  # the native product reads the weight in place up to here


class _ThinLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight, count = self.weight, input.numel() // self.in_features
        if torch.is_grad_enabled() or not 0 < count <= _MOST_ROWS or not input.dtype == weight.dtype == torch.bfloat16:
            return super().forward(input)
        out = torch.empty(count, self.out_features, dtype=torch.float32, device=input.device)
        rows = input.reshape(count, -1).contiguous()
        kernels.select(input.device, input.dtype).matmul(rows, weight.T, out, add=False)
        return (out if self.bias is None else out.add_(self.bias)).bfloat16().view(*input.shape[:-1], -1)


def speed_up_decoding(model: nn.Module) -> None:
    """Has the model's plain bf16 layers use our product for a few rows without gradient, where there is one."""
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.is_contiguous():
            backend = kernels.select(layer.weight.device, layer.weight.dtype)
            if backend.name == "native" and backend.operand_dtype(layer.weight.dtype) == torch.bfloat16:
                layer.__class__ = _ThinLinear
