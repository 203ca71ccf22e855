"""PyTorch alone: the losses as one would write them by hand, and the matrix products without a loss."""

import torch
from torch import Tensor

from benchmarks import losses
from benchmarks.losses import Forward
from benchmarks.states import Batch


def plain(loss: str) -> Forward:
    def forward(batch: Batch) -> Tensor:
        return losses.token_losses(loss, batch, *(each.float() for each in losses.project(loss, batch))).mean()

    return losses.opd_advantages if loss == "opd_advantages" else forward


def bare_products(loss: str) -> Forward:
    @torch.no_grad()
    def products(batch: Batch) -> tuple[Tensor, ...]:
        stand_in_gradient = losses.project(loss, batch)[0]
        torch.mm(stand_in_gradient, batch.weight)
        torch.mm(stand_in_gradient.T, batch.hidden)
        return ()

    return products
