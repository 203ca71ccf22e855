"""Which curves lead the page, and what they are called."""

from collections import defaultdict
from collections.abc import Sequence

from opdkern.report.runs import Run

TITLES = {
    "eval/kl": "Held-out KL",
    "eval/accuracy": "Held-out accuracy",
    "eval/score": "Held-out score",
    "eval/success": "Held-out success",
    "eval/informativeness": "Held-out informativeness",
    "accuracy": "Accuracy",
    "success": "Success",
    "reward": "Reward",
    "informativeness": "Informativeness",
    "advantage/response_mean": "Mean advantage",
    "advantage/stop": "Advantage at the stop token",
    "response_length": "Response length",
    "cut_off_fraction": "Share cut off",
    "entropy": "Entropy",
    "loss": "Loss",
    "advantage/beyond_bounds": "Share beyond the clip bounds",
    "clip_fraction": "Share clipped by PPO",
    "valid_actions": "Valid actions",
    "span/length": "Turns in a span",
    "credit/weight_std": "Spread of turn weights",
}


def outcomes(runs: Sequence[Run]) -> list[str]:
    """The held-out figures by which runs are compared."""
    return [metric for metric in leading(runs) if metric.startswith("eval/")]


def leading(runs: Sequence[Run]) -> list[str]:
    names = _names(runs)
    # With a grader, the reward is the accuracy again.
    if all(run.curves.get("reward") == run.curves.get("accuracy") for run in runs):
        names = [metric for metric in names if metric != "reward"]
    return [metric for metric in TITLES if metric in names]


def others(runs: Sequence[Run]) -> dict[str, list[str]]:
    """All the rest, by the first part of their names."""
    groups, shown = defaultdict(list), set(leading(runs))
    for metric in _names(runs):
        if metric not in shown:
            groups[metric.partition("/")[0] if "/" in metric else "training"].append(metric)
    return dict(sorted(groups.items()))


def _names(runs: Sequence[Run]) -> list[str]:
    """A standard error is drawn with its metric."""
    names = {metric for run in runs for metric in run.curves}
    return sorted(names - {f"{metric}_se" for metric in names})
