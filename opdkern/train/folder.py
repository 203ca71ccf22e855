"""The run folder: config, metrics, samples and the trained model."""

import json
import math
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from opdkern.train.config import Config
from opdkern.train.pair import Pair
from opdkern.train.recipe import dump_recipe


def check_output(config: Config) -> None:
    if config.output is not None:
        path = Path(config.output).expanduser()
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise ValueError(f"output {config.output!r} already exists and is not an empty folder; choose another")


class RunFolder:
    def __init__(self, config: Config) -> None:
        check_output(config)
        self.path = _fresh_folder(config.name) if config.output is None else Path(config.output).expanduser()
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / "config.yaml").open("x", encoding="utf-8") as file:
            file.write(dump_recipe(config))

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity.
        self.log("metrics", step, [{k: v if math.isfinite(v) else None for k, v in metrics.items()}])

    def log(self, name: str, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        """Append to `NAME.jsonl`."""
        with (self.path / f"{name}.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(json.dumps({"step": step, **row}) + "\n" for row in rows)

    def save_model(self, pair: Pair) -> None:
        """Write `model/`, which appears only once it is whole."""
        module, tokenizer = pair.student.module, pair.tokenizer
        if pair.stop_ids:
            module.generation_config.eos_token_id = pair.stop_ids
            tokenizer.eos_token_id = pair.stop_ids[0]
        partial = self.path / "model.partial"
        # Some published generation settings load with a warning, yet `save_pretrained` refuses them.
        generation, module.generation_config = module.generation_config, type(module.generation_config)()
        module.save_pretrained(partial)
        module.generation_config = generation
        generation.to_json_file(partial / "generation_config.json")
        tokenizer.save_pretrained(partial)
        partial.rename(self.path / "model")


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
