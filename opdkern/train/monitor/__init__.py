"""Watch a run: diagnostics, alarms, token records for the report, and trackers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opdkern.rollout import Trace
from opdkern.train.config import Config
from opdkern.train.folder import RunFolder


def check_monitor(config: Config) -> None:
    """Everything that can be checked before any weights load."""


class Monitor:
    """Exists on rank 0 only. In a resumed run, the folder's logs end at the step that it resumes from."""

    def __init__(self, config: Config, folder: RunFolder, tokenizer: Any) -> None:
        self.folder = folder
        self.alarms: list[str] = []  # those raised so far, for the run's summary

    def record(self, step: int, metrics: Mapping[str, float], traces: Sequence[Trace]) -> None:
        """Log a step's metrics, any evaluation's included. Step 0 has no traces."""
        if metrics:
            self.folder.log_metrics(step, metrics)

    def close(self) -> None:
        pass
