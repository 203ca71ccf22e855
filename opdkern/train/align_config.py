"""The settings of `method: align`."""

from dataclasses import dataclass

from opdkern.train.schema import Settings


@dataclass(frozen=True, kw_only=True)
class AlignSections(Settings):
    """The sections that this method adds to `Config`."""
