"""The CUDA back end: cuBLAS for the products and Triton for the rows."""

import math
from typing import Any

import torch
from torch import Tensor

from opdkern.kernels import triton_kernels
from opdkern.kernels.interface import (
    KINDS,
    REGULATIONS,
    Backend,
    Logits,
    Rectification,
    SoftmaxGradient,
    advantage_stats,
)
from opdkern.kernels.portable import Portable

# Eight logits a thread: 16-byte loads even of bf16, and no spills on sm_80, sm_90 or sm_100.
BLOCK = 2048
LAUNCH_OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}
# The divergence holds seven running values a logit. With four logits a thread it is 14% faster on an H200.
DIVERGENCE_BLOCK = 1024
ID_BLOCK = 256
TURN_BLOCK = 512
# The advantage kernel gives each program this many tokens, so that one long packed row is still spread out.
SEGMENT = 4096


def _tile(tensor: Tensor) -> tuple[Tensor, int]:
    assert tensor.stride(1) == 1 or tensor.shape[1] == 1
    return tensor, tensor.stride(0)


def _logits(logits: Logits) -> tuple[Tensor, int, float, float]:
    return *_tile(logits.raw), float(logits.scale), float(logits.cap)


class Triton(Backend):
    name = "triton"
    tile_dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def chunk_rows(self) -> tuple[int, int]:
        return 1024, 2048

    def walk_bytes(self) -> int:
        return 512 << 20

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, *, add: bool) -> None:
        if a.dtype == out.dtype:
            out.addmm_(a, b, beta=int(add))
        elif add:
            torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
        else:
            torch.mm(a, b, out_dtype=out.dtype, out=out)

    def launch(self, kernel: Any, programs: int, *args: Any, **constants: int) -> None:
        # Triton launches on the current device, wherever its tensors are.
        with torch.cuda.device_of(args[0]):
            kernel[(programs,)](*args, **constants, **LAUNCH_OPTIONS)

    def scale_rows(self, source: Tensor, factor: Tensor, out: Tensor, ids: Tensor | None = None) -> None:
        # torch's own product is not vectorised when it also changes the type.
        if ids is None and out.dtype in self.tile_dtypes:
            args = *_tile(source), factor, *_tile(out), out.shape[1]
            self.launch(triton_kernels.scale_rows_kernel, len(out), *args, BLOCK=BLOCK)
        else:
            super().scale_rows(source, factor, out, ids)

    def softmax_stats(self, logits: Logits, stats: Tensor) -> None:
        rows, width = logits.raw.shape
        args = *_logits(logits), *_tile(stats), width
        self.launch(triton_kernels.softmax_stats_kernel, rows, *args, CAPPED=bool(logits.cap), BLOCK=BLOCK)

    def softmax_gradient(self, logits: Logits, gradient: SoftmaxGradient, first_column: int, out: Tensor) -> None:
        rows, width = out.shape
        tiles = (arg for tensor in (*gradient, out) for arg in _tile(tensor))
        args = *_logits(logits), *tiles, width, first_column, gradient.ids.shape[1]
        kernel = triton_kernels.softmax_gradient_kernel
        self.launch(kernel, rows, *args, CAPPED=bool(logits.cap), BLOCK=BLOCK, ID_BLOCK=ID_BLOCK)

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
        rows, width = student.raw.shape
        # Without a gradient the kernel touches neither, so any tensor can hold their place.
        tiles = (arg for tensor in (stats, upstream, out) for arg in _tile(stats if tensor is None else tensor))
        self.launch(
            triton_kernels.divergence_kernel,
            rows,
            *(*_logits(student), *_logits(teacher), *tiles, width, first_column, float(beta), 1.0 - beta),
            KIND=KINDS.index(kind),
            CAPPED=bool(student.cap),
            TEACHER_CAPPED=bool(teacher.cap),
            FIND_STATS=find_stats,
            GRADIENT=out is not None,
            BLOCK=DIVERGENCE_BLOCK,
        )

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
        length = logprobs.shape[-1] if logprobs.dim() else 1
        out, sums = torch.empty_like(logprobs), logprobs.new_empty(*logprobs.shape[:-1], math.ceil(length / SEGMENT), 4)
        if out.numel():
            self.launch(
                triton_kernels.advantages_kernel,
                sums.numel() // 4,
                *(logprobs, teacher_logprobs, out if mask is None else mask.view(torch.uint8), out, sums),
                *(length, float(low), float(high)),
                REGULATION=REGULATIONS.index(regulation),
                MASKED=mask is not None,
                BLOCK=SEGMENT,
            )
        return [out, *advantage_stats(sums.sum(-2))] if with_stats else [out]

    def rectify(self, inputs: Rectification, mixture: bool) -> Tensor:
        out = torch.empty_like(inputs.logprobs)
        args = *inputs, out, len(out), inputs.weights.shape[1]
        self.launch(triton_kernels.rectify_kernel, len(inputs.tokens), *args, MIXTURE=mixture, BLOCK=TURN_BLOCK)
        return out


class InterpretedTriton(Triton):
    """The same kernels on CPU tensors, under TRITON_INTERPRET=1. It truncates to bf16, so its tiles stay fp32."""

    tile_dtypes = (torch.float32,)
    operand_dtype = Portable.operand_dtype
