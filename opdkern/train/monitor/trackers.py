"""Copy metrics and alarms to TensorBoard and to Weights & Biases."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Protocol

from opdkern.report.logs import Row
from opdkern.train.config import Config


class Tracker(Protocol):
    def log(self, step: int, metrics: Mapping[str, float | None]) -> None: ...

    def alarm(self, step: int, name: str, message: str) -> None: ...

    def close(self) -> None: ...


def check_trackers(config: Config) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(config.monitor, name) and find_spec(name) is None:
            raise ValueError(f"monitor.{name} needs the {name} package: pip install 'opdkern[{name}]'")


def open_trackers(config: Config, folder: Path, history: Sequence[Row]) -> list[Tracker]:
    """`history` is what a resumed run has logged already."""
    trackers: list[Tracker] = []
    if config.monitor.wandb:
        trackers.append(WeightsAndBiases(config, folder, history))
    if config.monitor.tensorboard:
        trackers.append(TensorBoard(folder, history))
    return trackers


class TensorBoard:
    def __init__(self, folder: Path, history: Sequence[Row]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides what an interrupted run logged after its checkpoint.
        redone = history[-1]["step"] + 1 if history else 0
        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=redone)

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def alarm(self, step: int, name: str, message: str) -> None:
        self.writer.add_text(f"alarms/{name}", message, step)

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    """W&B cannot take steps back, so a resumed run becomes a new one there, with the history so far."""

    def __init__(self, config: Config, folder: Path, history: Sequence[Row]) -> None:
        import wandb

        entity, _, project = str(config.monitor.wandb).rpartition("/")
        # Free-form mappings, such as a server's request options, may hold keys.
        settings = {key: value for key, _ in config.leaves() if not isinstance(value := attrgetter(key)(config), dict)}
        try:
            self.run = wandb.init(
                entity=entity or None,
                project=project,
                name=folder.name,
                dir=folder,
                config=settings,
                reinit="create_new",
            )
        except wandb.Error as error:
            raise ValueError(f"monitor.wandb: {error}") from None
        for row in history:
            self.log(row["step"], {name: value for name, value in row.items() if name != "step"})

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        self.run.log(dict(metrics), step=step, commit=True)

    def alarm(self, step: int, name: str, message: str) -> None:
        self.run.alert(title=name, text=f"Step {step}: {message}", level="WARN")

    def close(self) -> None:
        self.run.finish()
