"""Where a model's logits come from: a projection of its hidden states, or a tensor that the caller holds."""

import torch
from torch import Tensor

from opdkern.kernels.interface import GATHERED_ROWS, Backend, Logits
from opdkern.ops.engine.rows import Index, spans, take_rows


def padded(columns: int) -> int:
    """A tile's row stride: aligned, but no multiple of a large power of two, where rows would share cache sets."""
    return (columns + 127) // 128 * 128 + 64


def as_tile(buffer: Tensor, rows: int, columns: int) -> Tensor:
    return buffer[: rows * padded(columns)].view(rows, -1)[:, :columns]


class Projection:
    def __init__(
        self,
        backend: Backend,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        scale: float,
        cap: float,
    ) -> None:
        self._backend, self._hidden, self._weight = backend, hidden, weight
        self._dtype, self._scale, self._cap = dtype, scale, cap
        # Autocast rounds a bias together with its weight.
        self._bias = bias.to(dtype) if bias is not None and bias.dtype == weight.dtype else bias
        self.buffer = hidden.new_empty(0)  # for its tile of logits; see `Call.reserve_tiles`
        self.operand_dtype, self.weight_dtype = backend.operand_dtype(dtype), backend.weight_dtype(dtype)
        self.width = weight.shape[1]

    @property
    def converts_weight(self) -> bool:
        """Whether `weight_rows` has to copy."""
        return not (self._weight.dtype == self._dtype == self.weight_dtype and 1 in self._weight.stride())

    def convert_weight(self) -> None:
        """Copies the weight once, instead of once for every chunk. Only for a narrow `weight_dtype`."""
        converted = self._backend.empty(self._weight.shape, self._dtype, self._weight.device)
        self._weight = converted.copy_(self._weight)

    def _operand(self, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        matrix = matrix.to(self._dtype).to(dtype)
        return matrix if 1 in matrix.stride() else matrix.contiguous()

    def hidden_rows(self, index: Index) -> Tensor:
        return self._operand(take_rows(self._hidden, index), self.operand_dtype)

    def weight_rows(self, columns: Index) -> Tensor:
        return self._operand(take_rows(self._weight, columns), self.weight_dtype)

    def _finish(self, raw: Tensor, columns: Index) -> Logits:
        if self._bias is not None:
            raw += self._bias[columns].to(raw.dtype)
        return Logits(raw, self._scale, self._cap)

    def whole_rows(self, hidden: Tensor, panels: list[slice]) -> Logits:
        """Logits over the whole vocabulary, valid until the next projection."""
        raw = as_tile(self.buffer, len(hidden), panels[-1].stop)
        for columns in panels:
            self._backend.matmul(hidden, self.weight_rows(columns).T, raw[:, columns], add=False)
        return self._finish(raw, slice(0, panels[-1].stop))

    def tile(self, hidden: Tensor, weight: Tensor, columns: slice) -> Logits:
        """Logits at `columns`, whose rows of the head are `weight`. Valid until the next projection."""
        raw = as_tile(self.buffer, len(hidden), len(weight))
        self._backend.matmul(hidden, weight.T, raw, add=False)
        return self._finish(raw, columns)

    def _multiply_at(self, a: Tensor, ids: Tensor, out: Tensor, *, transposed: bool) -> None:
        """`out = a @ weight[ids]`, or by its transpose."""
        if not self.converts_weight and self._backend.multiply_at(a, self._weight, ids, out, transposed=transposed):
            return
        for part in spans(len(ids), GATHERED_ROWS):
            if transposed:
                self._backend.matmul(a, self.weight_rows(ids[part]).T, out[:, part], add=False)
            else:
                self._backend.matmul(a[:, part], self.weight_rows(ids[part]), out, add=part.start > 0)

    def at_ids(self, hidden: Tensor, ids: Tensor) -> Logits:
        """Logits at some ids. Valid until the next projection."""
        raw = as_tile(self.buffer, len(hidden), len(ids))
        self._multiply_at(hidden, ids, raw, transposed=True)
        return self._finish(raw, ids)

    def combine(self, gradient: Tensor, ids: Tensor, out: Tensor) -> None:
        """Writes the gradient of the hidden states, from that of the logits at some ids."""
        self._multiply_at(gradient, ids, out, transposed=False)


def given_logits(backend: Backend, logits: Tensor, index: Index, scale: float) -> Logits:
    raw = take_rows(logits, index)
    if raw.dtype not in backend.tile_dtypes:
        raw = raw.to(backend.sum_dtype)
    return Logits(raw if raw.stride(1) == 1 else raw.contiguous(), scale)
