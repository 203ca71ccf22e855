"""From annotated rollouts to one optimiser step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from opdkern.methods import Method
from opdkern.methods.base import Stats
from opdkern.rollout import Batch, LanguageModel, Rollout, Trace, pack, ranks
from opdkern.train.config import OptimizerConfig


def accumulate(
    student: LanguageModel,
    method: Method,
    rollouts: Sequence[Rollout],
    budget: int,
    reduction: str = "token_mean",
    traces: list[Trace] | None = None,
) -> dict[str, float]:
    """The loss and the method's statistics over all rollouts, with the gradient added up unless grad mode is off.

    Tokens are weighted by counts over the whole step, so the split into micro-batches and ranks changes nothing.
    `traces` gains one for each rollout, in order.
    """
    tokens = sum(len(rollout.response) for rollout in rollouts)
    results = []
    for batch in pack(rollouts, budget, student.device):
        divisors = [tokens if reduction == "token_mean" else length * len(rollouts) for length in batch.lengths]
        weights = (bool(batch.places) / torch.tensor(divisors)).repeat_interleave(torch.tensor(batch.lengths))
        with student.autocast():
            loss, stats = student.root(partial(_loss, student, method, batch, weights.to(student.device)))
        if torch.is_grad_enabled():
            (loss * ranks.size()).backward()  # FSDP2 averages over the ranks
        if batch.places:
            results.append((batch.places, loss.item(), {name: values.detach().cpu() for name, values in stats.items()}))

    totals: dict[str, float] = defaultdict(float)
    found: dict[int, dict[str, Tensor]] = {place: {} for place in range(len(rollouts))}
    for places, value, stats in chain.from_iterable(ranks.gather(results)):
        lengths = [len(rollouts[place].response) for place in places]
        totals["loss"] += value
        for name, values in stats.items():
            totals[name] += values.mean().item() * sum(lengths) / tokens
            for place, part in zip(places, values.split(lengths) if values.ndim else (), strict=False):
                found[place][name] = part
    if traces is not None:
        traces += map(Trace, rollouts, found.values())
    return dict(totals)


def _loss(student: LanguageModel, method: Method, batch: Batch, weights: Tensor) -> tuple[Tensor, Stats]:
    return method.loss(batch, student.hidden(batch), student.head, weights)


class Optimizer:
    """Fused AdamW with a schedule and clipping. A step whose gradient is not finite is skipped."""

    def __init__(self, module: torch.nn.Module, config: OptimizerConfig, steps: int) -> None:
        self.config = config
        self.steps = steps
        self.skipped = 0
        self.parameters = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        groups = [
            {"params": [p for p in self.parameters.values() if p.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in self.parameters.values() if p.ndim <= 1], "weight_decay": 0.0},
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

    @torch.no_grad()
    def step(self, step: int) -> dict[str, float]:
        gradients = [_local(weight.grad) for weight in self.parameters.values() if weight.grad is not None]
        norm = math.hypot(*ranks.gather(torch.nn.utils.get_total_norm(gradients).item()))
        if math.isfinite(norm):
            if self.config.max_grad_norm is not None and norm > self.config.max_grad_norm:
                torch._foreach_mul_(gradients, self.config.max_grad_norm / norm)
            for group in self.adamw.param_groups:
                group["lr"] = self.rate(step)
            self.adamw.step()
        else:
            self.skipped += 1
        self.adamw.zero_grad()
        return {"grad_norm": norm, "lr": self.rate(step)}

    def state(self) -> dict[str, Tensor]:
        """AdamW's tensors by name, to save or to load into. A weight that has had no update gets its zeros now."""
        tensors: dict[str, Tensor] = {}
        for name, weight in self.parameters.items():
            if not (state := self.adamw.state[weight]):
                state["step"] = torch.zeros((), device=weight.device)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
            tensors |= {f"{name}.{kind}": tensor for kind, tensor in state.items()}
        return tensors


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
