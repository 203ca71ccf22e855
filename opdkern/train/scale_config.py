"""The settings of memory and checkpoints."""

from dataclasses import dataclass

from opdkern.train.schema import Settings


@dataclass(frozen=True, kw_only=True)
class ScaleSections(Settings):
    pass
