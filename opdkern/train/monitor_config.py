"""The settings of diagnostics, alarms and trackers."""

import re
from dataclasses import dataclass, field

from opdkern.train.schema import Settings, setting


@dataclass(frozen=True, kw_only=True)
class MonitorConfig(Settings):
    prefix = "monitor."

    responses: int = setting(4, "responses kept token by token at a recorded step; 0 keeps none", at_least=0)
    every: int | None = setting(None, "steps between recorded steps; null makes about 20 in the run", above=0)
    tensorboard: bool = setting(False, "also log to tensorboard/ in the run folder")
    wandb: str | None = setting(None, "also log to this Weights & Biases PROJECT or ENTITY/PROJECT")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.every is not None and not self.responses:
            raise ValueError(f"monitor.every is {self.every}, but it has no effect when monitor.responses is 0")
        if self.wandb is not None and not re.fullmatch(r"([^/]+/)?[^/\\#?%:]{1,128}", self.wandb):
            raise ValueError(f"monitor.wandb must be PROJECT or ENTITY/PROJECT, without \\ # ? % :, got {self.wandb!r}")


@dataclass(frozen=True, kw_only=True)
class MonitorSections(Settings):
    monitor: MonitorConfig = field(default_factory=MonitorConfig)
