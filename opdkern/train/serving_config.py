"""The settings of vLLM, as sampler and as teacher."""

from dataclasses import dataclass

from opdkern.train.schema import Settings


@dataclass(frozen=True, kw_only=True)
class ServingSections(Settings):
    pass
