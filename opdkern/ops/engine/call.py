"""What every pass over one call's tensors sets up."""

import torch
from torch import Tensor

from opdkern import kernels
from opdkern.kernels.interface import Backend
from opdkern.ops.engine.problem import TOKENS, Needs, Operands, Spec
from opdkern.ops.engine.rows import Index
from opdkern.ops.engine.scorers import DivergenceScorer, Scorer, Tiles, TokenScorer
from opdkern.ops.engine.sources import Projection, given_logits, padded
from opdkern.ops.engine.top_k import StudentTopK, TeacherTopK


def scorer_for(backend: Backend, spec: Spec) -> Scorer:
    if spec.kind == TOKENS:
        return TokenScorer(backend, spec)
    if spec.top_k is None:
        return DivergenceScorer(backend, spec)
    return TeacherTopK(backend, spec) if spec.tail else StudentTopK(backend, spec)


class Call:
    def __init__(self, operands: Operands, spec: Spec, needs: Needs) -> None:
        self.operands, self.spec, self.needs = operands, spec, needs
        self.device = operands.hidden.device
        self.backend = kernels.select(self.device, spec.sum_dtype)
        self.scorer = scorer_for(self.backend, spec)
        models = (
            (*operands[:3], spec.dtype, spec.scale, spec.cap),
            (*operands[3:6], spec.teacher_dtype, spec.teacher_scale, spec.teacher_cap),
        )
        # The student's, then any teacher's. None where the caller holds logits.
        self.projections = [Projection(self.backend, *model) for model in models if model[1] is not None]  # type: ignore[arg-type]

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.backend.empty(shape, dtype or self.spec.sum_dtype, self.device)

    def reserve_tiles(self, projections: list[Projection], rows: int, columns: int, *, gradient: bool) -> Tensor:
        """Gives each projection room for its logits, and returns room for their gradient.

        One allocation, because malloc gives a large block back to the system at once, but keeps several smaller ones.
        """
        size, narrow = rows * padded(columns), projections[0].operand_dtype
        gradient_size = size * narrow.itemsize // self.spec.sum_dtype.itemsize if gradient else 0
        sizes = [size] * len(projections) + [gradient_size]
        *buffers, gradient_buffer = self.empty(sum(sizes)).split(sizes)
        for projection, buffer in zip(projections, buffers, strict=True):
            projection.buffer = buffer
        return gradient_buffer.view(narrow)

    def add_column_sums(self, gradient: Tensor, out: Tensor) -> None:
        # As a product, because torch's sum would first widen the whole tile on a CPU.
        self.backend.matmul(gradient.new_ones(1, len(gradient)), gradient, out[None], add=True)

    def given_tiles(self, index: Index) -> Tiles:
        assert self.operands.teacher_hidden is not None
        return Tiles(
            given_logits(self.backend, self.operands.hidden, index, self.spec.scale),
            given_logits(self.backend, self.operands.teacher_hidden, index, self.spec.teacher_scale),
        )
