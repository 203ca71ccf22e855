"""The settings of `method: coach`."""

from dataclasses import dataclass

from opdkern.train.schema import Settings


@dataclass(frozen=True, kw_only=True)
class CoachSections(Settings):
    """The sections that this method adds to `Config`."""
