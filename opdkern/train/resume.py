"""Find the run to continue, and make sure that it is the same run."""

import re
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from opdkern.train.checkpoints import Checkpoint
from opdkern.train.config import Config
from opdkern.train.folder import CONFIG, holds_files
from opdkern.train.recipe import SETTINGS, load_recipe

# Settings that say where and for how long a run goes on, and not what it learns. A final dot means a whole section.
_CLIENT = ("url", "key_variable", "timeout", "retries", "concurrency")
_MAY_CHANGE = {
    *("output", "name", "steps", "device", "precision", "micro_batch_tokens", "sampling.batch_size", "eval.every"),
    *("memory.", "checkpoint.", "monitor.", "sampler.", "coach.max_failures", "coach.replies", "agent.logged_tasks"),
    *(f"{section}.{name}" for section in ("coach", "teacher_server") for name in _CLIENT),
    *("environment.workers", "environment.python", "environment.timeout", "environment.start_timeout"),
    *("agent.overlong", "prompts.max_tokens"),  # what a run that met an overlong prompt is told to change
}


@dataclass(frozen=True)
class EarlierRun:
    path: Path
    checkpoint: Checkpoint | None  # None if it stopped before its first

    @classmethod
    def find(cls, config: Config) -> "EarlierRun | None":
        """None if `output` is still empty, so that one command both starts a run and continues it."""
        path = _latest_default(config.name) if config.output is None else Path(config.output).expanduser()
        if not holds_files(path):
            return None
        if not (path / CONFIG).is_file():
            raise ValueError(f"{path} is not a run's folder, so there is nothing to resume: it has no {CONFIG}")
        _check_same_settings(load_recipe(path / CONFIG), config, path)
        checkpoint = Checkpoint.latest(path)
        if checkpoint is None and (path / "model").exists():
            raise ValueError(f"{path} has a model but no checkpoint, so it cannot be continued; choose another output")
        if checkpoint and checkpoint.state["step"] > config.steps:
            raise ValueError(f"steps is {config.steps}, but {path} has made {checkpoint.state['step']} already")
        return cls(path, checkpoint)


def _latest_default(name: str) -> Path:
    pattern = re.escape(name) + r"(-\d+)?"
    configs = [path for path in Path("runs").glob(f"*/{CONFIG}") if re.fullmatch(pattern, path.parent.name)]
    if not configs:
        raise ValueError(f"there is no run to resume in runs/{name}; name its folder with --output")
    return max(configs, key=lambda path: path.stat().st_mtime_ns).parent


def _check_same_settings(before: Config, now: Config, path: Path) -> None:
    for key, spec in SETTINGS.items():
        old, new = (attrgetter(key)(config) for config in (before, now))
        if spec.metadata.get("path") and isinstance(old, str) and isinstance(new, str):
            # Files move between machines, and the prompts are compared by what they hold.
            old, new = Path(old).name, Path(new).expanduser().resolve().name
        if old != new and key not in _MAY_CHANGE and key.rpartition(".")[0] + "." not in _MAY_CHANGE:
            raise ValueError(f"{key} is {new!r}, but the run in {path} has {old!r}, and resuming cannot change it")
