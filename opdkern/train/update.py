"""From annotated rollouts to one optimiser step."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from opdkern.methods import Method
from opdkern.rollout import LanguageModel, Rollout, pack
from opdkern.train.config import OptimizerConfig


def accumulate(
    student: LanguageModel, method: Method, rollouts: Sequence[Rollout], budget: int, reduction: str = "token_mean"
) -> dict[str, float]:
    """The loss and the method's statistics over all rollouts, with the gradient added up unless grad mode is off.

    Tokens are weighted by counts over the whole step, so the split into micro-batches changes nothing.
    """
    tokens = sum(len(rollout.response) for rollout in rollouts)
    totals: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros((), device=student.device))
    for batch in pack(rollouts, budget, student.device):
        divisors = [tokens if reduction == "token_mean" else length * len(rollouts) for length in batch.lengths]
        weights = (1 / torch.tensor(divisors)).repeat_interleave(torch.tensor(batch.lengths)).to(student.device)
        with student.autocast():
            loss, stats = method.loss(batch, student.hidden(batch), student.head, weights)
        if torch.is_grad_enabled():
            loss.backward()
        totals["loss"] += loss.detach()
        for name, values in stats.items():
            totals[name] += values.mean() * (len(batch.tokens) / tokens)
    return {name: total.item() for name, total in totals.items()}


class Optimizer:
    """Fused AdamW with a schedule and clipping. A step whose gradient is not finite is skipped."""

    def __init__(self, module: torch.nn.Module, config: OptimizerConfig, steps: int) -> None:
        self.config = config
        self.steps = steps
        self.skipped = 0
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in self.parameters if p.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in self.parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.adamw = torch.optim.AdamW(groups, betas=config.betas, fused=True)

    def rate(self, step: int) -> float:
        """The learning rate at a step, counted from 1. No step gets 0."""
        warmup = self.config.warmup_steps
        if step <= warmup:
            return self.config.lr * step / warmup
        if self.config.schedule == "linear":
            return self.config.lr * (self.steps - step + 1) / (self.steps - warmup)
        return self.config.lr

    def step(self, step: int) -> dict[str, float]:
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if math.isfinite(norm):
            if self.config.max_grad_norm is not None and norm > self.config.max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(self.parameters, self.config.max_grad_norm, norm)
            for group in self.adamw.param_groups:
                group["lr"] = self.rate(step)
            self.adamw.step()
        else:
            self.skipped += 1
        self.adamw.zero_grad()
        return {"grad_norm": norm.item(), "lr": self.rate(step)}
