"""Watch a run: diagnostics, alarms, token records for the report, and trackers."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from opdkern.ops.advantages import DEFAULT_BOUNDS
from opdkern.report.logs import read_log
from opdkern.rollout import Trace
from opdkern.train.config import Config
from opdkern.train.folder import RunFolder
from opdkern.train.monitor.alarms import ALARMS
from opdkern.train.monitor.diagnostics import diagnose
from opdkern.train.monitor.tokens import token_rows
from opdkern.train.monitor.trackers import check_trackers, open_trackers

logger = logging.getLogger(__name__)

_RECORDED_STEPS = 20


def check_monitor(config: Config) -> None:
    """Everything that can be checked before any weights load."""
    check_trackers(config)


class Monitor:
    """Exists on rank 0 only. In a resumed run, the folder's logs end at the step that it resumes from."""

    def __init__(self, config: Config, folder: RunFolder, tokenizer: Any) -> None:
        self.config, self.folder, self.tokenizer = config, folder, tokenizer
        logged = list(read_log(folder.path, "metrics"))
        self._history = [row for row in logged if "responses" in row]
        self._raised = {row["alarm"]: row for row in read_log(folder.path, "alarms")}
        self._trackers = open_trackers(config, folder.path, logged)

    @property
    def alarms(self) -> list[str]:
        """Those raised so far, for the run's summary."""
        return [f"Alarm at step {row['step']}, {name}. {row['message']}" for name, row in self._raised.items()]

    def record(self, step: int, metrics: Mapping[str, float], traces: Sequence[Trace]) -> None:
        """Log a step's metrics, any evaluation's included. An evaluation on its own, as at step 0, has no traces."""
        if not (metrics := {**diagnose(traces, self.config.loss.bounds or DEFAULT_BOUNDS), **metrics}):
            return
        self.folder.log_metrics(step, metrics)
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        for tracker in self._trackers:
            tracker.log(step, finite)
        if traces:
            self._history.append({"step": step, **finite})
            self._watch(step, traces)

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()

    def _watch(self, step: int, traces: Sequence[Trace]) -> None:
        settings, steps = self.config.monitor, self.config.steps
        due = step in (1, steps) or step % (settings.every or math.ceil(steps / _RECORDED_STEPS)) == 0
        for name, check in ALARMS.items():
            if name not in self._raised and (message := check(self._history)):
                self._raise(step, name, message)
                due = True
        if due and settings.responses:
            self.folder.log("tokens", step, token_rows(traces, settings.responses, self.tokenizer))

    def _raise(self, step: int, name: str, message: str) -> None:
        row = {"alarm": name, "message": message}
        self._raised[name] = {"step": step, **row}
        self.folder.log("alarms", step, [row])
        logger.warning("%s", self.alarms[-1])
        for tracker in self._trackers:
            tracker.alarm(step, name, message)
