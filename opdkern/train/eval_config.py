"""The settings of evaluation."""

from dataclasses import dataclass, field

from opdkern.train.schema import Settings, setting


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Settings):
    prefix = "eval."

    data: str | None = setting(None, "held-out prompt file; null holds out up to a fifth of data", path=True)
    prompts: int = setting(64, "most held-out prompts to use; 0 turns evaluation off", at_least=0)
    every: int | None = setting(None, "steps between evaluations, besides the first and last", above=0)


@dataclass(frozen=True, kw_only=True)
class EvalSections(Settings):
    eval: EvalConfig = field(default_factory=EvalConfig)
