"""The run folder: config, logs and the trained model. Only rank 0 writes."""

import json
import math
import shutil
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from opdkern.rollout import ranks
from opdkern.train.config import Config
from opdkern.train.pair import Pair
from opdkern.train.recipe import dump_recipe

CONFIG = "config.yaml"
LOCK = ".lock"
# By name, since users put files of their own in a run's folder.
_LOGS = ("metrics", "samples", "tokens", "alarms", "advice", "replies", "trajectories", "failures", "imitation")


def holds_files(path: Path) -> bool:
    """Whether there is anything to lose. A start that was killed may have left the lock and half a config."""
    return path.exists() and (
        not path.is_dir() or any(child.name not in (LOCK, f"{CONFIG}.partial") for child in path.iterdir())
    )


def check_output(config: Config) -> None:
    if config.output is not None and holds_files(path := Path(config.output).expanduser()):
        advice = "choose another, or pass --resume to continue it" if (path / CONFIG).is_file() else "choose another"
        raise ValueError(f"output {config.output!r} already exists and is not an empty folder; {advice}")


class RunFolder:
    """A new folder, or the `existing` one of a resumed run. It is locked until `close`."""

    def __init__(self, config: Config, existing: Path | None = None) -> None:
        self._lock: FileLock | None = None
        self.path = ranks.on_first(lambda: self._claim(config, existing))

    def _claim(self, config: Config, existing: Path | None) -> Path:
        path = existing or (_fresh_folder(config.name) if config.output is None else Path(config.output).expanduser())
        path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / LOCK, timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(f"{path} is in use by a run that is still going") from None
        if existing is None:
            check_output(config)
        partial = path / f"{CONFIG}.partial"
        partial.write_text(dump_recipe(config), encoding="utf-8")
        partial.replace(path / CONFIG)
        return path

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity.
        self.log("metrics", step, [{k: v if math.isfinite(v) else None for k, v in metrics.items()}])

    def log(self, name: str, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        """Append to `NAME.jsonl`."""
        assert name in _LOGS
        if ranks.index() == 0:
            with (self.path / f"{name}.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(json.dumps({"step": step, **row}) + "\n" for row in rows)

    def rewind(self, step: int) -> None:
        """Cut each log before its first row of a later step, or a row that a crash left unfinished."""
        for path in filter(Path.is_file, (self.path / f"{name}.jsonl" for name in _LOGS)):
            with path.open("r+b") as file:
                kept = 0
                for line in file:
                    number = line.removeprefix(b'{"step": ').partition(b",")[0]
                    if not line.endswith(b"\n") or (number.isdigit() and int(number) > step):
                        break
                    kept += len(line)
                file.truncate(kept)

    def save_model(self, pair: Pair) -> None:
        """Write `model/` in fp32, and `adapter/` under LoRA. All ranks call this."""
        model = pair.student.export(torch.float32, torch.device("cpu" if ranks.index() == 0 else "meta"))
        ranks.on_first(lambda: self._write_model(model, pair))

    def _write_model(self, model: Any, pair: Pair) -> None:
        if pair.student.has_adapters:
            model.save_pretrained(self._partial("adapter"), save_embedding_layers=False)
            self._publish("adapter")
            model = model.merge_and_unload()
        # Some published generation settings load with a warning, yet `save_pretrained` refuses them.
        generation, model.generation_config = model.generation_config, type(model.generation_config)()
        if pair.stop_ids:
            generation.eos_token_id, pair.tokenizer.eos_token_id = pair.stop_ids, pair.stop_ids[0]
        partial = self._partial("model")
        model.save_pretrained(partial)
        generation.to_json_file(partial / "generation_config.json")
        pair.tokenizer.save_pretrained(partial)
        self._publish("model")

    def _partial(self, name: str) -> Path:
        shutil.rmtree(path := self.path / f"{name}.partial", ignore_errors=True)
        return path

    def _publish(self, name: str) -> None:
        """The folder appears only once it is whole, and only then does an earlier one go."""
        path, old = self.path / name, self.path / f"{name}.old"
        if path.exists():
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        (self.path / f"{name}.partial").rename(path)
        shutil.rmtree(old, ignore_errors=True)


def _fresh_folder(name: str) -> Path:
    numbers = count(2)
    path = Path("runs", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        try:
            path.mkdir()  # claims the name, even against a run started at the same moment
            return path
        except FileExistsError:
            path = Path("runs", f"{name}-{next(numbers)}")
