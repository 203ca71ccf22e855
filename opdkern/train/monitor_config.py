"""The settings of diagnostics, alarms and trackers."""

from dataclasses import dataclass

from opdkern.train.schema import Settings


@dataclass(frozen=True, kw_only=True)
class MonitorSections(Settings):
    pass
