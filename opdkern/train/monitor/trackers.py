"""Copy metrics and alarms to TensorBoard and to Weights & Biases."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any, Protocol

from opdkern.report.logs import Row
from opdkern.rollout import ranks
from opdkern.train.config import Config


class Tracker(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def alarm(self, step: int, name: str, message: str) -> None: ...

    def close(self) -> None: ...


def check_trackers(config: Config) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(config.monitor, name) and find_spec(name) is None:
            raise ValueError(f"monitor.{name} needs the {name} package: pip install 'opdkern[{name}]'")
    if config.monitor.wandb:
        ranks.on_first(_log_in)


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

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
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
        entity, _, project = str(config.monitor.wandb).rpartition("/")
        # Free-form mappings, such as a server's request options, may hold keys.
        settings = {key: value for key, _ in config.leaves() if not isinstance(value := attrgetter(key)(config), dict)}
        with _wandb() as wandb:
            self.run = wandb.init(
                entity=entity or None,
                project=project,
                name=folder.name,
                dir=folder,
                config=settings,
                reinit="create_new",
            )
        for row in history:
            # The last step stays open: if its evaluation was interrupted, that comes next.
            metrics = {name: value for name, value in row.items() if name != "step" and value is not None}
            self.run.log(metrics, step=row["step"], commit=False)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.run.log(dict(metrics), step=step, commit=True)

    def alarm(self, step: int, name: str, message: str) -> None:
        self.run.alert(title=name, text=f"Step {step}: {message}", level="WARN")

    def close(self) -> None:
        crashed = sys.exc_info()[0] is not None
        self.run.finish(exit_code=int(crashed))


def _log_in() -> None:
    """`wandb.init` would do it too, but only after the weights have loaded."""
    with _wandb() as wandb:
        if wandb.setup().settings.mode == "online":
            wandb.login()


@contextmanager
def _wandb() -> Iterator[Any]:
    import wandb

    try:
        yield wandb
    except wandb.Error as error:
        raise ValueError(f"monitor.wandb: {error}") from None
