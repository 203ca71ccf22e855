"""What each fused op computes, in plain PyTorch that stores its logits. To read, and to debug against.

These return per-token values. The policy losses are the formulas of objectives.py applied to `logprobs`.
"""

import math

import torch
from torch import Tensor

from opdkern.ops.head import Head


def logits(hidden: Tensor, head: Head | Tensor) -> Tensor:
    """In fp32 or wider, from the product on."""
    head = Head(head) if isinstance(head, Tensor) else head
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    values = hidden.to(dtype) @ head.weight.to(dtype).T
    if head.bias is not None:
        values = values + head.bias
    values = values[..., : head.vocab_size] * head.scale
    return values if head.softcap is None else head.softcap * torch.tanh(values / head.softcap)


def logprobs(logits: Tensor, tokens: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    """The tokens' log-probs, and the entropy."""
    logp = (logits / temperature).log_softmax(-1)
    return logp.gather(-1, tokens[..., None])[..., 0], -(logp.exp() * logp).sum(-1)


def divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    kind: str = "reverse_kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    top_k: int | None = None,
    renormalize: bool = False,
) -> Tensor:
    logp, logq = (logits / temperature).log_softmax(-1), (teacher_logits.detach() / temperature).log_softmax(-1)
    if top_k is not None:
        logp, ids = logp.topk(min(top_k, logp.shape[-1]))
        logq = logq.gather(-1, ids)
    if renormalize:
        logp, logq = logp.log_softmax(-1), logq.log_softmax(-1)

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(-1)

    if kind == "reverse_kl" or (kind == "jsd" and beta == 1):
        return kl(logp, logq)
    if kind == "forward_kl" or beta == 0:
        return kl(logq, logp)
    logm = torch.logaddexp(logq + math.log(beta), logp + math.log1p(-beta))
    return beta * kl(logq, logm) + (1 - beta) * kl(logp, logm)


def top_k_divergence(
    logits: Tensor,
    teacher_ids: Tensor,
    teacher_logprobs: Tensor,
    kind: str = "reverse_kl",
    beta: float = 0.5,
    tail: str = "bucket",
    logprob_floor: float | None = None,
    max_loss: float | None = None,
    temperature: float = 1.0,
) -> Tensor:
    everywhere = (logits / temperature).log_softmax(-1)
    logp, logq = everywhere.gather(-1, teacher_ids), teacher_logprobs.detach()
    if tail == "cut":
        if logprob_floor is not None:
            logp, logq = logp.clamp(min=logprob_floor), logq.clamp(min=logprob_floor)
        return (logq.exp() * (logq - logp)).sum(-1).clamp(0, max_loss)
    rest = everywhere.scatter(-1, teacher_ids, -math.inf).logsumexp(-1, keepdim=True)
    teacher_rest = (1 - logq.exp().sum(-1, keepdim=True)).log()
    return divergence(torch.cat([logp, rest], -1), torch.cat([logq, teacher_rest], -1), kind, beta)


def opd_advantages(
    logprobs: Tensor, teacher_logprobs: Tensor, regulation: str | None = None, bounds: tuple[float, float] = (-10, 10)
) -> Tensor:
    gap = (teacher_logprobs - logprobs).detach()
    return {None: gap, "clip": gap.clamp(*bounds), "log_scale": gap.sign() * gap.abs().log1p()}[regulation]
