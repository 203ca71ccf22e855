"""What every pass over one call's tensors sets up."""

import torch
from torch import Tensor

from opdkern import kernels
from opdkern.ops.engine.problem import Needs, Operands, Spec
from opdkern.ops.engine.rows import Index
from opdkern.ops.engine.scorers import Tiles, scorer_for
from opdkern.ops.engine.sources import Projection, given_logits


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

    def given_tiles(self, index: Index) -> Tiles:
        assert self.operands.teacher_hidden is not None
        return Tiles(
            given_logits(self.backend, self.operands.hidden, index, self.spec.scale),
            given_logits(self.backend, self.operands.teacher_hidden, index, self.spec.teacher_scale),
        )
