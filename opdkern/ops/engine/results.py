"""What a forward pass leaves for the loss and for backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdkern import kernels
from opdkern.ops.engine.call import scorer_for
from opdkern.ops.engine.problem import Needs, Operands, Spec
from opdkern.ops.engine.sources import padded


class Scored(NamedTuple):
    """Shapes never depend on the mask's values. Whatever a schedule does not use is empty."""

    outputs: Tensor  # [rows, outputs], zero at masked rows
    order: Tensor  # with `size`, the live rows; the tensors below hold those rows first
    size: Tensor  # on the CPU, so that backward need not wait
    saved: Tensor  # recompute: the scorer's statistics
    hidden_sum: Tensor  # single pass: gradients, not yet scaled or rounded
    head_store: Tensor  # see `keeps_logit_gradient`
    head_slots: Tensor  # sampled: for each row of the head, its row of the store, or -1
    bias_sum: Tensor


def keeps_logit_gradient(live_rows: int, vocab: int, head_store: Tensor) -> bool:
    """Whether the store holds the gradient of the logits, from which backward makes the head's in one product.

    It does while that is smaller than the head's gradient in fp32, which it holds otherwise.
    """
    return live_rows * padded(vocab) <= head_store.numel()


def head_sum(head_store: Tensor, spec: Spec) -> Tensor:
    return head_store.view(spec.sum_dtype).view(spec.vocab, -1)


def result_layout(
    operands: Operands, spec: Spec, needs: Needs, single_pass: bool
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shapes and types of the last five fields of `Scored`."""
    backend = kernels.select(operands.hidden.device, spec.sum_dtype)
    rows, width, operand_dtype = operands.rows, operands.hidden.shape[-1], backend.operand_dtype(spec.dtype)
    store: Any = spec.vocab * width * (spec.sum_dtype.itemsize // operand_dtype.itemsize)
    if not spec.sampled:
        store = torch.sym_min(rows * padded(spec.vocab), store)
    return [
        ((rows if any(needs) and not single_pass else 0, scorer_for(backend, spec).saved_width), spec.sum_dtype),
        ((rows if single_pass and needs.hidden else 0, width), spec.sum_dtype),
        ((store if single_pass and needs.weight else 0,), operand_dtype),
        ((spec.vocab if spec.sampled and needs.weight else 0,), torch.long),
        ((spec.vocab if single_pass and needs.bias else 0,), spec.sum_dtype),
    ]
