"""The settings of a data set's columns, of grading and of evaluation."""

from dataclasses import dataclass, field
from typing import Literal

from opdkern.train.schema import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ColumnsConfig(Settings):
    prefix = "columns."

    prompt: str | None = setting(None, "column with the prompt; null tries the usual names")
    answer: str | None = setting(None, "column with the reference answer; null tries the usual names")


@dataclass(frozen=True, kw_only=True)
class GraderConfig(Settings):
    prefix = "grader."

    kind: Literal["math", "exact", "judge", "function"] | None = setting(None, "what grades a response")
    function: str | None = setting(None, "function only: FILE.py:NAME or MODULE:NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind == "function" and self.function is None:
            raise ValueError("grader.kind is function, so grader.function must name one, as FILE.py:NAME")
        if self.kind != "function" and self.function is not None:
            raise ValueError(f"grader.function is {self.function!r}, but it acts only when grader.kind is function")


@dataclass(frozen=True, kw_only=True)
class RewardConfig(Settings):
    prefix = "reward."

    weight: float = setting(0.0, "opd only: weight of the GRPO loss that is added to distillation", at_least=0)
    normalize_std: bool = setting(True, "divide by the standard deviation of a prompt's grades")


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Settings):
    prefix = "eval."

    data: str | None = setting(None, "held-out prompts; null holds out up to a fifth of data", path=True)
    prompts: int = setting(64, "most held-out prompts to use; 0 turns evaluation off", at_least=0)
    every: int | None = setting(None, "steps between evaluations, besides the first and last", above=0)
    samples: int = setting(1, "responses to each held-out prompt: the k of avg@k, and pass@k's largest", above=0)
    temperature: float | None = setting(None, "of those responses; 0 is greedy, null is as in training", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature == 0 and self.samples > 1:
            raise ValueError(f"eval.temperature is 0, so all {self.samples} of eval.samples would be the same")


@dataclass(frozen=True, kw_only=True)
class EvalSections(Settings):
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    grader: GraderConfig = field(default_factory=GraderConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
