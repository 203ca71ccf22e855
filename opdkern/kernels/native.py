"""The CPU back end: the C++ kernels of csrc/."""

import math

import torch
from torch import Tensor

from opdkern import _native  # type: ignore[attr-defined]
from opdkern.kernels.interface import (
    KINDS,
    REGULATIONS,
    Logits,
    Rectification,
    SoftmaxGradient,
    advantage_buffers,
)
from opdkern.kernels.portable import Portable

INSTRUCTION_SETS = dict(_native.instruction_sets())
THREADED: bool = _native.threaded

# The type in which our product for an instruction set takes its first operand. Other products are torch's.
_PRODUCT_DTYPES = {"avx2": torch.float32, "avx512_bf16": torch.bfloat16}

_Tile = tuple[int, int, bool]


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    if not tensor.is_cpu or (tensor.data_ptr() == 0 and tensor.numel()):
        raise TypeError(f"the CPU kernels cannot read a {type(tensor).__name__} on {tensor.device}")
    return tensor.data_ptr()


def _tile(tensor: Tensor | None) -> _Tile:
    if tensor is None:
        return 0, 0, False
    assert tensor.dtype in Native.tile_dtypes
    assert tensor.stride(1) == 1 or tensor.shape[1] == 1
    return _address(tensor), tensor.stride(0), tensor.dtype == torch.bfloat16


def _logits(logits: Logits) -> tuple[_Tile, float, float]:
    return _tile(logits.raw), logits.scale, logits.cap


def _extent(tile: Tensor, first_column: int = 0) -> tuple[int, int, int, int]:
    return tile.shape[0], tile.shape[1], first_column, torch.get_num_threads()


def _operand(matrix: Tensor, ids: Tensor | None = None) -> tuple[int, ...]:
    free_stride, depth_stride = (
        1 if size == 1 else step for size, step in zip(matrix.shape, matrix.stride(), strict=True)
    )
    assert 1 in (free_stride, depth_stride)
    return _address(matrix), matrix.element_size(), free_stride, depth_stride, _address(ids)


class Native(Portable):
    name = "native"
    scratch_tiles = 0
    may_overwrite_teacher = True  # one thread takes a row from left to right, and writes behind what it reads
    tile_dtypes = (torch.float32, torch.bfloat16)

    def __init__(self, instruction_set: str) -> None:
        super().__init__()
        self.instruction_set = instruction_set
        self.product_dtype = _PRODUCT_DTYPES.get(instruction_set)
        self._kernels = INSTRUCTION_SETS[instruction_set]

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype == self.product_dtype else torch.float32

    def weight_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype == torch.bfloat16 and self.product_dtype else torch.float32

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        buffer = super().empty(shape, dtype, device)
        _native.prefer_huge_pages(buffer.data_ptr(), buffer.nbytes)
        return buffer

    def discard(self, buffer: Tensor) -> None:
        _native.discard_pages(buffer.data_ptr(), buffer.nbytes)

    def scale_rows(self, source: Tensor, factor: Tensor, out: Tensor, ids: Tensor | None = None) -> None:
        if out.dtype not in self.tile_dtypes:
            return super().scale_rows(source, factor, out, ids)
        self._kernels.scale_rows(_extent(out), _tile(source), _address(ids), float(factor), _tile(out))

    def _product(
        self, a: Tensor, b: Tensor, out: Tensor, add: bool, b_ids: Tensor | None = None, out_ids: Tensor | None = None
    ) -> None:
        assert b.dtype in (a.dtype, torch.bfloat16)
        target, sizes = (*_tile(out)[:2], _address(out_ids)), (len(a), out.shape[1], a.shape[1])
        multiply = getattr(_native, f"multiply_{self.instruction_set}")
        multiply(_operand(a), _operand(b.T, b_ids), target, *sizes, add, torch.get_num_threads())

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, *, add: bool) -> None:
        if a.dtype != self.product_dtype:
            return super().matmul(a, b, out, add=add)
        self._product(a, b, out, add)

    def multiply_at(self, a: Tensor, matrix: Tensor, ids: Tensor, out: Tensor, *, transposed: bool) -> bool:
        # The ids choose along the one dimension that is not contiguous.
        possible = a.dtype == self.product_dtype and matrix.stride(0) > 1 and min(matrix.shape) > 1
        if possible:
            self._product(a, matrix.T if transposed else matrix, out, False, b_ids=ids)
        return possible

    def add_product_at(self, a: Tensor, b: Tensor, out: Tensor, ids: Tensor) -> None:
        if a.dtype != self.product_dtype:
            return super().add_product_at(a, b, out, ids)
        self._product(a, b, out, True, out_ids=ids)

    def draw_columns(self, norms: Tensor, uniforms: Tensor, threshold: float, least: float) -> tuple[Tensor, Tensor]:
        ids, chances = torch.empty_like(norms, dtype=torch.long), torch.empty_like(norms)
        addresses = [_address(x) for x in (norms, uniforms, ids, chances)]
        count = self._kernels.draw_columns(len(norms), addresses, threshold, least)
        return ids[:count], chances[:count]

    def take_columns(self, tile: Tensor, ids: Tensor, out: Tensor) -> None:
        self._kernels.take_columns(_extent(out), _tile(tile), _address(ids), _tile(out))

    def column_norms(self, logits: Logits, offsets: Tensor) -> Tensor:
        out = logits.raw.new_empty(logits.raw.shape[1])
        self._kernels.column_norms(_extent(logits.raw), _logits(logits), _address(offsets), _address(out))
        return out

    def softmax_stats(self, logits: Logits, stats: Tensor) -> None:
        self._kernels.softmax_stats(_extent(logits.raw), _logits(logits), _tile(stats))

    def softmax_gradient(self, logits: Logits, gradient: SoftmaxGradient, first_column: int, out: Tensor) -> None:
        extent, id_count = _extent(out, first_column), gradient.ids.shape[1]
        self._kernels.softmax_gradient(extent, _logits(logits), *map(_tile, gradient), id_count, _tile(out))

    def divergence(
        self,
        student: Logits,
        teacher: Logits,
        kind: str,
        beta: float,
        stats: Tensor,
        *,
        find_stats: bool,
        upstream: Tensor | None = None,
        first_column: int = 0,
        out: Tensor | None = None,
    ) -> None:
        tiles = _extent(student.raw, first_column), _logits(student), _logits(teacher)
        self._kernels.divergence(*tiles, KINDS.index(kind), beta, _tile(stats), find_stats, _tile(upstream), _tile(out))

    def advantages(
        self,
        logprobs: Tensor,
        teacher_logprobs: Tensor,
        mask: Tensor | None,
        regulation: str | None,
        low: float,
        high: float,
        with_stats: bool,
    ) -> list[Tensor]:
        results, shape = advantage_buffers(logprobs), logprobs.shape
        extent = math.prod(shape[:-1]), math.prod(shape[-1:]), 0, torch.get_num_threads()
        addresses = [_address(logprobs), _address(teacher_logprobs), _address(mask), *map(Tensor.data_ptr, results)]
        self._kernels.advantages(extent, addresses, REGULATIONS.index(regulation), low, high)
        return results if with_stats else results[:1]

    def rectify(self, inputs: Rectification, mixture: bool) -> Tensor:
        out = self.empty(inputs.logprobs.shape, torch.float32, inputs.logprobs.device)
        extent = len(inputs.tokens), len(out), 0, torch.get_num_threads()
        self._kernels.rectify(extent, [_address(x) for x in (*inputs, out)], inputs.weights.shape[1], mixture)
        return out
