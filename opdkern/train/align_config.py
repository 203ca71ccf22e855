"""The settings of `method: align`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from opdkern.train.schema import Settings, setting

ENCODER = "Qwen/Qwen3-Embedding-0.6B"


def _at_most_one(section: Settings, *names: str) -> None:
    for name in names:
        if (getattr(section, name) or 0) > 1:
            raise ValueError(f"{section.prefix}{name} must be at most 1, got {getattr(section, name)}")


@dataclass(frozen=True, kw_only=True)
class EnvironmentConfig(Settings):
    prefix = "environment."

    name: str | None = setting(None, "a built-in environment, or module:Class")
    options: dict[str, Any] = field(default_factory=dict, metadata={"help": "the environment's own options"})
    workers: int = setting(8, "most processes that play episodes", above=0)
    python: str | None = setting(None, "another interpreter for the workers")
    timeout: float = setting(60.0, "seconds for one reset or step", above=0)
    start_timeout: float = setting(600.0, "seconds for a worker to load", above=0)


@dataclass(frozen=True, kw_only=True)
class AgentConfig(Settings):
    prefix = "agent."

    turns_per_update: int | None = setting(None, "most turns in a mini-batch; null is one update a step", above=0)
    overlong: Literal["error", "cut"] = setting("error", "stop at an overlong turn prompt, or cut off its start")
    eval_temperature: float = setting(0.4, "temperature in held-out episodes; 0 is greedy", at_least=0)
    logged_tasks: int | None = setting(None, "tasks a step whose trajectories are saved; null is all", at_least=0)


@dataclass(frozen=True, kw_only=True)
class ImitationConfig(Settings):
    prefix = "imitation."

    updates: int = setting(0, "supervised updates on the environment's scripted player, before all else", at_least=0)
    turns: int = setting(16, "turns in each of them", above=0)
    rate: float = setting(1e-4, "their first learning rate, which falls linearly", above=0)
    error_rate: float = setting(1.0, "the player's chance of acting at random; 1 teaches the format alone", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_most_one(self, "error_rate")


@dataclass(frozen=True, kw_only=True)
class AdvantageConfig(Settings):
    prefix = "advantage."

    scope: Literal["trajectory", "turn"] = setting("trajectory", "count a reward once a trajectory or once a turn")
    normalize_std: bool = setting(True, "divide by the standard deviation of the task's rewards")
    invalid_penalty: float = setting(0.1, "cost of a turn that breaks the format", at_least=0)
    invalid_residual: Literal["bounded", "released"] = setting("bounded", "how that cost enters the advantage")


@dataclass(frozen=True, kw_only=True)
class MatchingConfig(Settings):
    prefix = "matching."

    encoder: str | None = setting(None, f"sentence-transformers model for thinking; null is {ENCODER}", path=True)
    teacher_tokens: int | None = setting(None, "longest teacher response; null is 4 x sampling.max_tokens", above=0)
    gamma: float = setting(0.8, "least similarity of a source turn", at_least=-1)
    top_k: int = setting(3, "most sources for a turn", above=0)
    action_threshold: float | None = setting(0.8, "least similarity of the two actions; null is no filter", at_least=-1)
    tau_match: float = setting(0.1, "temperature of the sources' weights", at_least=1e-6)
    tau_profile: float = setting(0.1, "temperature of the profiles that place the cuts", at_least=1e-6)
    alpha_max: float = setting(0.8, "most that sources replace the turn's own teacher; 0 is not at all", at_least=0)
    aggregation: Literal["probability_mixture", "log_mean"] = setting(
        "probability_mixture", "how the sources' scores are combined"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_most_one(self, "action_threshold", "alpha_max")
        if self.gamma >= 1:
            raise ValueError(f"matching.gamma must be below 1, got {self.gamma}")


@dataclass(frozen=True, kw_only=True)
class CreditConfig(Settings):
    prefix = "credit."

    allocation: Literal["span", "turn", "token", "random", "uniform"] = setting(
        "span", "how a trajectory's advantage is shared out; uniform is GRPO"
    )
    tau_credit: float = setting(0.5, "temperature of the shares", above=0)
    eta: float = setting(0.5, "how far turn weights follow the shares", above=0)
    density_min: float = setting(0.0, "least credit per token, relative to the mean", at_least=0)
    density_max: float = setting(4.0, "most credit per token, relative to the mean", at_least=1)
    quantile: float = setting(0.8, "quantile of the step's profile distances above which a span is cut", at_least=0)
    theta_min: float = setting(0.01, "lower limit of that threshold", at_least=0)
    theta_max: float = setting(0.1, "upper limit of that threshold", at_least=0)
    min_span: int = setting(2, "fewest turns in a span", above=0)
    max_span: int = setting(8, "most turns in a span", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_most_one(self, "eta", "density_min", "quantile", "theta_max")
        if self.theta_min > self.theta_max:
            raise ValueError(f"credit.theta_min is {self.theta_min}, above credit.theta_max, {self.theta_max}")
        if self.max_span < (least := 2 * self.min_span - 1):
            raise ValueError(f"credit.max_span must be at least 2 * credit.min_span - 1 = {least}, got {self.max_span}")


@dataclass(frozen=True, kw_only=True)
class DistillConfig(Settings):
    prefix = "distill."

    kind: Literal["opsd", "sdar", "opsd_released"] | None = setting(None, "a self-distillation term to add to the loss")
    coef: float = setting(0.01, "its weight", above=0)
    gate_beta: float = setting(5.0, "sdar only: sharpness of the gate", above=0)


@dataclass(frozen=True, kw_only=True)
class AlignSections(Settings):
    """The sections that this method adds to `Config`."""

    environment: EnvironmentConfig = field(default_factory=EnvironmentConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)
    imitation: ImitationConfig = field(default_factory=ImitationConfig)
    advantage: AdvantageConfig = field(default_factory=AdvantageConfig)
    matching: MatchingConfig = field(default_factory=MatchingConfig)
    credit: CreditConfig = field(default_factory=CreditConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
