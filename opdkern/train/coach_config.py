"""The settings of `method: coach`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from opdkern.train.schema import Settings, setting
from opdkern.train.serving_config import check_address


@dataclass(frozen=True, kw_only=True)
class FeedbackConfig(Settings):
    prefix = "feedback."

    kind: Literal["experience", "critique", "category", "rubrics", "context", "score"] = setting(
        "experience", "what the teacher is shown; score is the GRPO baseline, with no teacher"
    )
    context: str | None = setting(None, "context only: a .txt or .json file, for rows with no context", path=True)
    placement: Literal["user", "system"] = setting("user", "context only: the message that a text goes into")
    max_tokens: int = setting(4096, "longest text shown to the teacher; the rest is cut", above=0)
    refresh_every: int | None = setting(None, "steps after which the student becomes the teacher", above=0)


@dataclass(frozen=True, kw_only=True)
class CoachConfig(Settings):
    prefix = "coach."

    model: str | None = setting(None, "the coach; null is the student as it starts", path=True)
    url: str | None = setting(None, "a server's base URL, or openai; null runs the coach in this process")
    engine: Literal["transformers", "vllm"] = setting("transformers", "what runs a local coach")
    temperature: float = setting(0.7, "temperature of the coach's replies", at_least=0)
    max_tokens: int = setting(2048, "longest reply", above=0)
    concurrency: int = setting(32, "most requests in progress at once", above=0)
    examples: str | None = setting(None, "file of worked reviews that go before each request", path=True)
    max_failures: float = setting(0.5, "stop when a larger share of replies is unusable; 1 never stops", at_least=0)
    replies: str | None = setting(None, "an earlier run's folder or replies.jsonl, to reuse", path=True)
    template_options: dict[str, Any] = field(
        default_factory=dict, metadata={"help": "local only: variables for the coach's chat template"}
    )
    engine_options: dict[str, Any] = field(default_factory=dict, metadata={"help": "vllm only: arguments of vllm.LLM"})
    request_options: dict[str, Any] = field(
        default_factory=dict, metadata={"help": "server only: more fields for each request"}
    )
    key_variable: str | None = setting(None, "server only: the environment variable that holds the key")
    timeout: float = setting(120.0, "server only: seconds to wait for each attempt", above=0)
    retries: int = setting(3, "server only: further attempts after a rate limit, error or timeout", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_address(self.prefix, None if self.url == "openai" else self.url, self.key_variable, others="openai or ")
        if self.max_failures > 1:
            raise ValueError(f"coach.max_failures is a share from 0 to 1, got {self.max_failures}")


@dataclass(frozen=True, kw_only=True)
class TemplatesConfig(Settings):
    prefix = "templates."

    advice: str | None = setting(None, "file with the request for an experience or a category", path=True)
    score: str | None = setting(None, "file with the request for a score or a critique", path=True)
    teacher: str | None = setting(None, "file that wraps the teacher's last message", path=True)
    rubrics: str | None = setting(None, "file with the request of `opdkern rubrics`", path=True)


@dataclass(frozen=True, kw_only=True)
class GeneralConfig(Settings):
    prefix = "general."

    data: str | None = setting(None, "prompts on which the initial student teaches, against forgetting", path=True)
    ratio: float = setting(0.25, "general prompts added to a step, as a share of batch_size", above=0)


@dataclass(frozen=True, kw_only=True)
class CoachSections(Settings):
    """The sections that this method adds to `Config`."""

    feedback: FeedbackConfig = field(default_factory=FeedbackConfig)
    coach: CoachConfig = field(default_factory=CoachConfig)
    templates: TemplatesConfig = field(default_factory=TemplatesConfig)
    general: GeneralConfig = field(default_factory=GeneralConfig)
