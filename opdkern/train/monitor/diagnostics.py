"""A step's diagnostics, from the per-token values that the loss returned anyway."""

from collections.abc import Sequence
from statistics import fmean, median

import torch

from opdkern.methods.informativeness import informativeness
from opdkern.rollout import Trace


def diagnose(traces: Sequence[Trace], bounds: tuple[float, float]) -> dict[str, float]:
    """A figure that is undefined in this step is left out."""
    if not traces:
        return {}
    figures = {"responses": len(traces), "response_length_median": median(len(t.rollout.response) for t in traces)}
    if grades := [trace.rollout.grade for trace in traces if trace.rollout.grade is not None]:
        figures["accuracy"] = fmean(grades)
    if taught := [t for t in traces if "raw_advantages" in t.values and t.values["raw_advantages"].isfinite().all()]:
        figures |= _teacher_signal(taught, bounds)
    return figures


def _teacher_signal(traces: Sequence[Trace], bounds: tuple[float, float]) -> dict[str, float]:
    advantages = [trace.values["raw_advantages"] for trace in traces]
    means, pooled = [values.mean().item() for values in advantages], torch.cat(advantages)
    stops = [values[-1].item() for values, trace in zip(advantages, traces, strict=True) if trace.rollout.stopped]
    halves = [values.tensor_split(2) for values in advantages if len(values) > 1]
    figures = {
        "advantage/response_mean": fmean(means),
        "advantage/beyond_bounds": (pooled != pooled.clamp(*bounds)).sum().item() / len(pooled),
        "advantage/stop": fmean(stops) if stops else None,
        "advantage/dilution": fmean((late.mean() - early.mean()).item() for early, late in halves) if halves else None,
    }
    if graded := {place: t.rollout.grade for place, t in enumerate(traces) if t.rollout.grade is not None}:
        found = informativeness([means[place] for place in graded], list(graded.values()))
        figures |= {
            "informativeness": found.value,
            "informativeness_se": found.standard_error,
            "informativeness/right": found.right,
            "informativeness/wrong": found.wrong,
        }
    return {name: value for name, value in figures.items() if value is not None}
