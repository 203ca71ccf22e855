"""Liger's two distillation losses."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

import opdkern
from opdkern import Head
from opdkern.integrations.liger.options import OptionsModule


@dataclass(eq=False)
class LigerFusedLinearJSDLoss(OptionsModule):
    """`weight_soft_loss` times the JSD at `temperature`, plus `weight_hard_loss` times the labels' cross entropy."""

    weight_hard_loss: float = 0.5
    weight_soft_loss: float = 0.5
    beta: float = 0.5
    ignore_index: int = -100
    temperature: float = 1.0
    compiled: bool = True
    chunk_size: int = 1024
    return_soft_hard_loss: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("temperature")
        self.require_fraction("beta")

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        mask, head = true_labels != self.ignore_index, Head(student_weight, student_bias)
        trains = torch.is_grad_enabled()
        # With both weights zero, the loss must still be tied to the graph.
        trains_hard, trains_soft = self.weight_hard_loss != 0, self.weight_soft_loss != 0 or self.weight_hard_loss == 0
        soft = hard = torch.zeros((), device=student_input.device)
        if trains_soft or self.return_soft_hard_loss:
            with torch.set_grad_enabled(trains and trains_soft):
                soft = opdkern.linear_divergence(
                    student_input,
                    _widened(head, len(teacher_weight)),
                    teacher_input,
                    Head(teacher_weight, teacher_bias),
                    kind="jsd",
                    beta=self.beta,
                    temperature=self.temperature,
                    mask=mask,
                )
        if trains_hard or self.return_soft_hard_loss:
            with torch.set_grad_enabled(trains and trains_hard):
                hard = opdkern.linear_token_loss(student_input, head, true_labels, torch.neg, mask=mask)
        loss = self.weight_soft_loss * soft + self.weight_hard_loss * hard
        return (loss, soft.detach(), hard.detach()) if self.return_soft_hard_loss else loss


def _widened(head: Head, vocab_size: int) -> Head:
    """Where the teacher's vocabulary is longer, Liger gives the student logits of zero."""
    missing = vocab_size - len(head.weight)
    if missing <= 0:
        return head
    return Head(pad(head.weight, (0, 0, 0, missing)), None if head.bias is None else pad(head.bias, (0, missing)))


@dataclass(eq=False)
class LigerFusedLinearJSD(OptionsModule):
    """The JSD at `temperature`, over the tokens whose label is not `ignore_index`."""

    jsd_beta: float = 0.5
    ignore_index: int = -100
    temperature: float = 1.0
    accum_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("temperature")
        self.require_fraction("jsd_beta")
        self.require_choice("accum_dtype", (None, torch.float32))

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:
        mask = None if shift_labels is None else shift_labels != self.ignore_index
        models = student_input, student_weight, teacher_input, teacher_weight
        return opdkern.linear_divergence(
            *models, kind="jsd", beta=self.jsd_beta, temperature=self.temperature, mask=mask
        )
