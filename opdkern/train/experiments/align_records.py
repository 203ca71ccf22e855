"""Episodes as metrics, and as rows for the run folder."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from statistics import fmean
from typing import Any

from opdkern.methods.align.credit import Credit
from opdkern.methods.align.play import Played
from opdkern.tasks.environments import Episode
from opdkern.train.evaluation import Evaluation, length_metrics


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    finished = [episode for episode in episodes if not episode.failure]
    means = {name: fmean(getattr(episode, name) for episode in finished) for name in ("reward", "score", "success")}
    return means | {
        "turns": fmean(len(episode.turns) for episode in finished),
        "valid_actions": fmean(turn.valid for episode in finished for turn in episode.turns),
        "failed_episodes": len(episodes) - len(finished),
    }


def failure_rows(episodes: Sequence[Episode], split: str) -> list[dict[str, Any]]:
    return [{"split": split, "task": e.task, "turn": len(e.turns), **asdict(e.failure)} for e in episodes if e.failure]


def evaluation_of(played: Played) -> Evaluation:
    finished = [episode for episode in played if not episode.failure]
    metrics = episode_metrics(list(played)) | length_metrics([r for episode in finished for r in played[episode]])
    for category in sorted({episode.category for episode in finished} - {""}):
        metrics[f"success/{category}"] = fmean(e.success for e in finished if e.category == category)
    samples = [
        {
            "prompt": played[episode][0].prompt.messages,
            "response": episode.turns[0].response,
            "stopped": played[episode][0].stopped,
            "task": episode.task,
            "score": episode.score,
            "actions": [turn.action for turn in episode.turns],
        }
        for episode in finished
    ]
    headline = {"Held-out success": f"{sum(episode.success for episode in finished)} of {len(finished)}"}
    return Evaluation({f"eval/{name}": value for name, value in metrics.items()}, samples, headline)


def trajectory_rows(episodes: Sequence[Episode], credit: Credit, tasks: int | None) -> Iterator[dict[str, Any]]:
    """The trained episodes of the step's first `tasks` tasks. A source is given as [episode, turn]."""
    turns = credit.turns
    advantages, residuals = credit.advantage.tolist(), credit.residual.tolist()
    weights = credit.allocation["turn_weight"].tolist() if credit.allocation else [1.0] * len(turns)
    sources = credit.matches.sources.tolist() if credit.matches else [[]] * len(turns)
    for (task, slot), group in groupby(credit.spans(), lambda span: turns[span.start].position[:2]):
        if tasks is not None and task >= tasks:
            return
        episode, spans = episodes[slot], list(group)
        yield {
            "episode": slot,
            "task": episode.task,
            "reward": episode.reward,
            "advantage": advantages[spans[0].start],
            "spans": [len(span) for span in spans],
            "turns": [
                {
                    "message": turn.message,
                    "response": turn.response,
                    "action": turn.action,
                    "valid": turn.valid,
                    "teacher": turns[row].teacher_text,
                    "sources": [turns[source].position[1:] for source in sources[row] if source >= 0],
                    "weight": weights[row],
                    "residual": residuals[row],
                }
                for row, turn in enumerate(episode.turns, spans[0].start)
            ],
        }
