"""What the AlignOPSD ops compute, in plain PyTorch with loops, in the inputs' own precision. Tokens are padded."""

import itertools
import math

import torch
from torch import Tensor


def match_turns(
    student_embeddings: Tensor,
    teacher_embeddings: Tensor,
    lengths: list[list[int]],
    gamma: float = 0.8,
    top_k: int = 3,
    tau_match: float = 0.1,
    tau_profile: float = 0.1,
    alpha_max: float = 0.8,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sources, weights, alpha and distance, with all thinking present."""
    student, teacher = (torch.nn.functional.normalize(x, dim=1) for x in (student_embeddings, teacher_embeddings))
    sources = torch.full((len(student), top_k), -1)
    weights, alpha = student.new_zeros(len(student), top_k), student.new_zeros(len(student))
    distance = torch.full_like(alpha, math.nan)
    first = 0
    for task in lengths:
        turns = slice(first, first + sum(task))
        cosines = (student[turns] @ teacher[turns].T).clamp(-1, 1)
        rollouts = list(itertools.pairwise(itertools.accumulate(task, initial=0)))
        for start, stop in rollouts:
            siblings, previous = [bounds for bounds in rollouts if bounds != (start, stop)], None
            for target in range(start, stop):
                row, turn = cosines[target], first + target
                best = [a + int(row[a:b].argmax()) for a, b in siblings]
                chosen = [source for _, source in sorted((-float(row[v]), v) for v in best if row[v] >= gamma)][:top_k]
                share = (row[chosen] / tau_match).softmax(0)
                sources[turn, : len(chosen)], weights[turn, : len(chosen)] = first + torch.tensor(chosen), share
                alpha[turn] = alpha_max * (share * (row[chosen] - gamma) / (1 - gamma)).sum()
                profile = (torch.cat([row[:start], row[stop:]]) / tau_profile).softmax(0) if chosen else None
                if profile is not None and previous is not None:
                    middle = (profile + previous) / 2
                    distance[turn] = sum(torch.xlogy(p, p / middle).sum() for p in (profile, previous)) / math.log(4)
                previous = profile
        first = turns.stop
    return sources, weights, alpha, distance


def rectify_gaps(
    logprobs: Tensor, teacher_logprobs: Tensor, cross_logprobs: Tensor, weights: Tensor, alpha: Tensor
) -> Tensor:
    aligned = torch.where(alpha[:, None] > 0, (cross_logprobs + weights.T[..., None].log()).logsumexp(0), 0)
    return (1 - alpha[:, None]) * teacher_logprobs + alpha[:, None] * aligned - logprobs


def span_bounds(distance: list[float], theta: float, theta_min: float, min_span: int, max_span: int) -> list[int]:
    """One trajectory's cuts, with 0 and its length."""
    bounds = [0, len(distance)]
    for turn in sorted((k for k, value in enumerate(distance) if value > theta), key=lambda k: -distance[k]):
        if all(abs(turn - bound) >= min_span for bound in bounds):
            bounds = sorted([*bounds, turn])
    while too_long := [(a, b) for a, b in itertools.pairwise(bounds) if b - a > max_span]:
        a, b = too_long[0]
        guides = [k for k in range(a + min_span, b - min_span + 1) if distance[k] >= theta_min]
        bounds = sorted([*bounds, max(guides, key=distance.__getitem__, default=(a + b) // 2)])
    return bounds


def span_credit(
    gaps: Tensor,
    token_counts: Tensor,
    lengths: list[list[int]],
    advantages: Tensor,
    distance: Tensor,
    quantile: float = 0.8,
    theta_min: float = 0.01,
    theta_max: float = 0.1,
    min_span: int = 2,
    max_span: int = 8,
    tau_credit: float = 0.5,
    density_min: float = 0.0,
    density_max: float = 4.0,
    eta: float = 0.5,
) -> Tensor:
    """Token advantages under span allocation, with no residual."""
    real = torch.arange(gaps.shape[1], device=gaps.device) < token_counts[:, None]
    mean_gaps = torch.where(real, gaps, 0).sum(1) / token_counts
    theta = float(distance.nanquantile(quantile).clamp(theta_min, theta_max).nan_to_num(math.inf))
    sizes = [turns for task in lengths for turns in task]
    turn_advantages = []
    for advantage, mean_gap, tokens, distances in zip(
        advantages, mean_gaps.split(sizes), token_counts.to(gaps.dtype).split(sizes), distance.split(sizes), strict=True
    ):
        evidence = advantage.sign() * mean_gap / tau_credit
        bounds = span_bounds(distances.tolist(), theta, theta_min, min_span, max_span)
        spans = [slice(a, b) for a, b in itertools.pairwise(bounds)]
        span_shares = torch.stack([tokens[span].sum().log() + evidence[span].mean() for span in spans]).softmax(0)
        shares = [
            b * (tokens[span].log() + evidence[span]).softmax(0) for b, span in zip(span_shares, spans, strict=True)
        ]
        raw = tokens.sum() * torch.cat(shares) / tokens
        low, high = -1.0, float(raw.max())
        for _ in range(60):
            density = (raw - (low + high) / 2).clamp(density_min, density_max)
            low, high = ((low + high) / 2, high) if tokens @ density > tokens.sum() else (low, (low + high) / 2)
        turn_advantages.append(advantage * (1 - eta + eta * density))
    return torch.cat(turn_advantages)[:, None] * real
