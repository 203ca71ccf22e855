"""One call as the engine sees it: checked tensors, and options plain enough to cross a registered op."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

TOKENS = "tokens"


class Operands(NamedTuple):
    hidden: Tensor  # [..., H]; the logits themselves where there is no weight
    weight: Tensor | None = None
    bias: Tensor | None = None
    teacher_hidden: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None
    tokens: Tensor | None = None
    mask: Tensor | None = None
    teacher_ids: Tensor | None = None  # [..., k], in place of the teacher's states and head
    teacher_logprobs: Tensor | None = None
    seed: Tensor | None = None  # drawn outside the op, which so stays a pure function

    @property
    def rows(self) -> int:
        return math.prod(self.hidden.shape[:-1])


class Spec(NamedTuple):
    vocab: int
    dtype: torch.dtype  # the precision of the student's operands
    scale: float  # scale and cap include the temperature; a cap of zero is off
    cap: float
    max_workspace: int | None
    kind: str = TOKENS  # or a divergence
    teacher_dtype: torch.dtype = torch.float32
    teacher_scale: float = 1.0
    teacher_cap: float = 0.0
    beta: float = 0.5
    top_k: int | None = None
    renormalize: bool = False
    at_tokens: bool = False  # whether a divergence also gives each model's log-probs of `Operands.tokens`
    tail: str = ""  # "bucket" or "cut" where the top k are the teacher's
    logprob_floor: float | None = None
    max_loss: float | None = None
    sampled: bool = False  # whether a single pass runs on a sample of the vocabulary

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.float64 if torch.float64 in (self.dtype, self.teacher_dtype) else torch.float32

    @property
    def outputs(self) -> tuple[str, ...]:
        """The per-token values that the engine returns. Only the first, and a token's entropy, are differentiable."""
        if self.kind == TOKENS:
            return "logprobs", "entropy"
        masses = () if self.top_k is None else ("student_mass", "teacher_mass")
        at_tokens = ("logprobs",) if self.tail else ("logprobs", "teacher_logprobs")
        shares = ("kept_share",) if self.sampled else ()
        return "divergence", "entropy", *masses, *(at_tokens if self.at_tokens else ()), *shares


class Needs(NamedTuple):
    """Which gradients somebody asked for."""

    hidden: bool
    weight: bool
    bias: bool


def needs_of(operands: Operands) -> Needs:
    # Read here, outside autograd functions: their needs_input_grad stays true under no_grad.
    hidden, weight, bias = (x is not None and x.requires_grad and torch.is_grad_enabled() for x in operands[:3])
    return Needs(hidden, weight, bias)
