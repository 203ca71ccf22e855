"""Who races, and on which losses. Each library is imported only in the process that measures it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.contenders import liger, ours, pytorch, trl
from benchmarks.losses import BETAS, LOSSES, OBJECTIVES, Forward


class Contender(NamedTuple):
    build: Callable[..., Forward]  # From the name of a loss. Ours also take `max_workspace`.
    losses: tuple[str, ...]
    needs_gpu: bool = False


def _compiled(build: Callable[..., Forward]) -> Callable[..., Forward]:
    return lambda loss, **options: torch.compile(build(loss, **options), dynamic=False)


OURS = ("opdkern", "opdkern-compiled", "opdkern-approximate")
CONTENDERS = {
    "floor": Contender(pytorch.bare_products, (*BETAS, "top_k", *OBJECTIVES)),
    "opdkern": Contender(ours.build, LOSSES),
    "opdkern-compiled": Contender(_compiled(ours.build), LOSSES),
    "opdkern-approximate": Contender(partial(ours.build, approximate=True), ("reverse_kl",)),
    "eager": Contender(pytorch.plain, LOSSES),
    "compiled": Contender(_compiled(pytorch.plain), LOSSES),
    "liger": Contender(liger.chunked, (*BETAS, *OBJECTIVES)),
    "liger-256": Contender(partial(liger.chunked_divergence, chunk_size=256), tuple(BETAS)),
    "liger-scaled-ce": Contender(liger.scaled_cross_entropy, tuple(OBJECTIVES)),
    "liger-triton": Contender(liger.triton, (*BETAS, "logits_kl", "policy"), needs_gpu=True),
    "trl": Contender(trl.build, (*BETAS, "logits_kl", *OBJECTIVES)),
}
