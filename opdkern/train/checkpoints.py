"""Checkpoints: safetensors and JSON in a folder that appears only once it is whole."""

import json
import os
import re
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from opdkern.rollout import ranks

FORMAT = 1
_STATE = "state.json"
# A file is put together in memory, so its size is what a save costs there.
_FILE_BYTES = 256 << 20

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized, assuming the intent")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]

    @classmethod
    def latest(cls, run: Path) -> "Checkpoint | None":
        if not (paths := _whole(run)):
            return None
        try:
            state = json.loads((paths[-1] / _STATE).read_text(encoding="utf-8"))
            version = state["format"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damaged(paths[-1], error) from None
        if version != FORMAT:
            raise ValueError(f"{paths[-1]} has format {version}, and this opdkern reads {FORMAT}: upgrade opdkern")
        return cls(paths[-1], state)

    def load_into(self, tensors: Mapping[str, Tensor]) -> None:
        """Fills the tensors in place, however they were sharded when saved."""
        try:
            # A missing shard would otherwise leave its part of a tensor as it was.
            if lost := [name for name in self.state["files"] if not (self.path / name).is_file()]:
                raise FileNotFoundError(f"{lost[0]} is missing")
            reader = dcp.HuggingFaceStorageReader(str(self.path))
            dcp.load(dict(tensors), storage_reader=reader, no_dist=ranks.size() == 1)
        except (dcp.CheckpointException, OSError) as error:
            raise _damaged(self.path, error) from None


def save_checkpoint(run: Path, step: int, tensors: Mapping[str, Tensor], state: Mapping[str, Any], keep: int) -> None:
    """All ranks call this. If it raises `OSError`, the earlier checkpoints are as they were."""
    path = run / "checkpoints" / f"step-{step:08d}"
    partial = path.with_suffix(".partial")
    ends = accumulate(tensor.numel() * tensor.element_size() // ranks.size() for tensor in tensors.values())
    files = {name: 1 + end // _FILE_BYTES for name, end in zip(tensors, ends, strict=True)}

    def publish() -> None:
        with (partial / _STATE).open("w", encoding="utf-8") as file:
            names = sorted(shard.name for shard in partial.glob("*.safetensors"))
            json.dump({"format": FORMAT, "step": step, "files": names, **state}, file)
            file.flush()
            os.fsync(file.fileno())
        _sync(partial)
        partial.rename(path)
        _sync(path.parent)
        for old in _whole(run)[:-keep]:
            old.rename(old.with_suffix(".partial"))  # so that a half-deleted one is never taken for whole

    ranks.on_first(lambda: _sweep(run))
    try:
        # The default format is read with pickle, which can run code.
        writer = dcp.HuggingFaceStorageWriter(str(partial), fqn_to_index_mapping=files, save_distributed=True)
        dcp.save(dict(tensors), storage_writer=writer, no_dist=ranks.size() == 1)
        ranks.on_first(publish)
    except dcp.CheckpointException as error:
        raise OSError(_cause(error)) from None
    finally:
        ranks.on_first(lambda: _sweep(run))


def _whole(run: Path) -> list[Path]:
    return sorted(path for path in run.glob("checkpoints/*") if re.fullmatch(r"step-\d{8}", path.name))


def _sweep(run: Path) -> None:
    for path in run.glob("checkpoints/step-*.partial"):
        shutil.rmtree(path)


def _sync(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def _cause(error: BaseException) -> str:
    """What failed, without the tracebacks of every rank. Ctrl-C, which torch wraps too, goes on its way."""
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    if not isinstance(error, Exception):
        raise error
    return str(error)


def _damaged(path: Path, error: BaseException) -> ValueError:
    return ValueError(f"{path} cannot be read ({_cause(error)}); move it away to resume from the one before")
