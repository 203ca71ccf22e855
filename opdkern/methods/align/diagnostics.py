"""Summaries of a step's credit assignment. A figure that is undefined in a step is left out."""

import math
from statistics import fmean

import torch
from torch import Tensor

from opdkern import Matches
from opdkern.methods.align.credit import Credit
from opdkern.methods.align.matching import parse_decision
from opdkern.ops.align.credit import CUT_KINDS


def diagnose(credit: Credit) -> dict[str, float]:
    figures = {
        "credit/zero_advantage": _mean(credit.advantage == 0),
        "credit/abs_residual": _mean(credit.residual.abs()),
    }
    if credit.matches:
        figures |= _matching(credit, credit.matches)
    if credit.allocation:
        figures |= _weights(credit)
    if "cuts" in credit.allocation:
        figures |= _spans(credit)
    return {name: value for name, value in figures.items() if math.isfinite(value)}


def _matching(credit: Credit, matches: Matches) -> dict[str, float]:
    turns, chosen = credit.turns, matches.sources >= 0
    matched = chosen.any(1)
    index = torch.tensor([turn.position[2] for turn in turns], device=chosen.device)
    elsewhere = (matches.weights * (index[matches.sources] != index[:, None])).sum(1)
    return {
        "match/student_missing_thinking": fmean(not parse_decision(turn.student_text).thinking for turn in turns),
        "match/teacher_missing_thinking": fmean(not parse_decision(turn.teacher_text).thinking for turn in turns),
        "match/with_source": _mean(matched),
        "match/sources": _mean(chosen.sum(1)),
        "match/filter_retention": (chosen.sum() / matches.candidates.sum()).item(),
        "match/other_turn_weight": _mean(elsewhere[matched]),
        "match/usable_profiles": _mean(matches.candidates > 0),
        "match/profile_entropy": _mean(matches.profile_entropy),
        **_distribution("match/eligible_similarity", matches.eligible_similarity),
        **_distribution("match/selected_similarity", matches.similarity[chosen]),
        **_distribution("match/alpha", matches.alpha[matched]),
        **_distribution("match/distance", matches.distance),
    }


def _weights(credit: Credit) -> dict[str, float]:
    stats, tokens, scored = credit.allocation, credit.tokens, credit.scored
    assert scored is not None
    assert credit.plain_gaps is not None
    assert credit.gaps is not None
    weight = stats["turn_weight"]
    trajectory = torch.tensor([turn.position[2] == 0 for turn in credit.turns], device=weight.device).cumsum(0) - 1

    def totals(values: Tensor) -> Tensor:
        return trajectory.bincount(values.double())

    figures = {
        "credit/scored_turns": _mean(scored),
        "credit/weight": _mean(weight),
        "credit/weight_std": weight.std().item(),
        "credit/weight_min": weight.min().item(),
        "credit/weight_max": weight.max().item(),
        "credit/weight_length_correlation": _correlation(weight[scored], tokens[scored]),
        "credit/weight_evidence_correlation": _correlation(weight[scored], stats["evidence"][scored]),
        "credit/conservation_error": (totals(weight * tokens) / totals(tokens) - 1).abs().max().item(),
        **_distribution("gap/plain", credit.plain_gaps),
        **_distribution("gap/rectified", credit.gaps),
    }
    if "density" in stats:
        figures["credit/projected"] = _mean(totals((stats["density"] - stats["raw_density"]).abs() > 1e-5) > 0)
    return figures


def _spans(credit: Credit) -> dict[str, float]:
    lengths, stats = [len(span) for span in credit.spans()], credit.allocation
    return {
        "span/length": fmean(lengths),
        "span/length_min": min(lengths),
        "span/length_max": max(lengths),
        "span/theta": float(stats.get("theta", math.nan)),
        **{f"span/{kind}_cuts": int((stats["cuts"] == code).sum()) for code, kind in enumerate(CUT_KINDS) if code},
    }


def _mean(values: Tensor) -> float:
    return values.float().nanmean().item()


def _distribution(name: str, values: Tensor) -> dict[str, float]:
    ordered = values[~values.isnan()].sort().values  # `quantile` refuses more than 2^24 values
    points = {f"{name}_p{p}": ordered[(len(ordered) - 1) * p // 100].item() for p in (10, 50, 90) if len(ordered)}
    return {name: _mean(ordered), **points}


def _correlation(first: Tensor, second: Tensor) -> float:
    return torch.stack([first, second.float()]).corrcoef()[0, 1].item() if len(first) > 1 else math.nan
