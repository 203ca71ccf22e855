"""The folder that `opdkern eval` and `opdkern probe` write on request."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


class Records:
    """Rows are added as they come, so an interruption loses only the model in hand. With no folder, none are kept."""

    def __init__(self, folder: str | None) -> None:
        self.path = None if folder is None else Path(folder).expanduser()
        if self.path and self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise ValueError(f"--output {folder} is taken: name a new or empty folder")
        if self.path:
            self.path.mkdir(parents=True, exist_ok=True)

    def add(self, name: str, rows: Iterable[Mapping[str, Any]], **shared: Any) -> None:
        if self.path:
            with (self.path / f"{name}.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(json.dumps({**shared, **row}, default=str) + "\n" for row in rows)
