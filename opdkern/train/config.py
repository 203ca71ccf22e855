"""Every setting of a run."""

import random
from dataclasses import MISSING, asdict, dataclass, field
from operator import attrgetter
from typing import Any, Literal

from opdkern.train.align_config import AlignSections
from opdkern.train.coach_config import CoachSections
from opdkern.train.eval_config import EvalSections
from opdkern.train.monitor_config import MonitorSections
from opdkern.train.scale_config import ScaleSections
from opdkern.train.schema import Settings, default_of, missing, setting
from opdkern.train.serving_config import ServingSections


@dataclass(frozen=True, kw_only=True)
class PromptConfig(Settings):
    prefix = "prompts."

    max_tokens: int = setting(1024, "longest prompt, chat template included", above=0)
    overlong: Literal["error", "drop"] = setting("error", "what to do with a longer prompt")
    template: Literal["auto", "teacher", "plain"] = setting(
        "auto", "whose chat template; auto is the student's, or else the teacher's"
    )
    system: str | None = setting(None, "system message for prompts that have none")
    suffix: str | None = setting(None, "a line to add to each prompt, such as how to mark the answer")
    template_options: dict[str, Any] = field(
        default_factory=dict, metadata={"help": "variables for the template, such as {enable_thinking: false}"}
    )


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Settings):
    prefix = "sampling."

    max_tokens: int = setting(512, "longest response", above=0)
    temperature: float = setting(1.0, "temperature of the student's samples", above=0)
    batch_size: int = setting(64, "most responses decoded at once", above=0)


@dataclass(frozen=True, kw_only=True)
class LossConfig(Settings):
    prefix = "loss."

    kind: Literal["reverse_kl", "forward_kl", "jsd", "sampled"] = setting(
        "reverse_kl", "an exact divergence, or reverse KL estimated from the sampled token"
    )
    temperature: float = setting(1.0, "temperature of both models in the loss", above=0)
    reduction: Literal["token_mean", "sequence_mean"] = setting("token_mean", "weigh tokens or responses equally")
    regulation: Literal["clip", "log_scale"] | None = setting(None, "sampled only: how to tame large advantages")
    bounds: tuple[float, float] | None = setting(None, "clip only: the advantage's limits; null is [-10, 10]")
    beta: float | None = setting(None, "jsd only: the teacher's share of the mixture; null is 0.5", above=0)
    top_k: int | None = setting(None, "exact kinds only: sum over the student's top k tokens", above=0)
    approximate: bool = setting(False, "reverse_kl only: train on a sample of the vocabulary")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, acts, need in (
            ("regulation", self.kind == "sampled", "loss.kind is sampled"),
            ("bounds", self.regulation == "clip", "loss.regulation is clip"),
            ("beta", self.kind == "jsd", "loss.kind is jsd"),
            ("top_k", self.kind != "sampled", "loss.kind is not sampled"),
        ):
            if getattr(self, name) is not None and not acts:
                raise ValueError(f"loss.{name} is {getattr(self, name)!r}, but it acts only when {need}")
        if self.approximate and (self.kind != "reverse_kl" or self.top_k):
            raise ValueError("loss.approximate acts only when loss.kind is reverse_kl and loss.top_k is null")
        if self.bounds is not None and not self.bounds[0] < 0 < self.bounds[1]:
            raise ValueError(f"loss.bounds must be [low, high] with low < 0 < high, got {list(self.bounds)}")
        if self.beta is not None and self.beta >= 1:
            raise ValueError(f"loss.beta must be below 1, got {self.beta}")

    def op_options(self) -> dict[str, Any]:
        """The settings that the loss function takes under the same names."""
        return {k: v for k, v in asdict(self).items() if v and k not in ("kind", "reduction")}


@dataclass(frozen=True, kw_only=True)
class PolicyConfig(Settings):
    prefix = "policy."

    clip: float = setting(0.2, "PPO's limit on the probability ratio", above=0)
    dual_clip: float | None = setting(3.0, "largest ratio under a negative advantage; null is none", above=1)
    kl_coef: float = setting(0.0, "weight of the KL from the initial model", at_least=0)
    entropy_coef: float = setting(0.0, "weight of the entropy bonus", at_least=0)


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Settings):
    prefix = "optimizer."

    lr: float = setting(1e-5, "AdamW's peak learning rate", above=0)
    schedule: Literal["constant", "linear"] = setting("constant", "after warm-up, hold the rate or lower it towards 0")
    warmup_steps: int = setting(0, "steps over which the rate rises", at_least=0)
    betas: tuple[float, float] = setting((0.9, 0.95), "AdamW's decay rates")
    weight_decay: float = setting(0.0, "on matrices, not on biases or norms", at_least=0)
    max_grad_norm: float | None = setting(1.0, "clip the gradient to this norm; null does not clip", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"optimizer.betas must each be at least 0 and below 1, got {list(self.betas)}")


@dataclass(frozen=True, kw_only=True)
class Config(AlignSections, CoachSections, EvalSections, MonitorSections, ScaleSections, ServingSections):
    method: Literal["opd", "grpo", "coach", "align"] = setting(
        "opd", "distillation, task reward alone, LLM-as-a-Coach or AlignOPSD"
    )
    student: str = setting(MISSING, "model to train: a Hugging Face name or a folder", path=True)
    teacher: str | None = setting(None, "model to learn from; it must share the student's tokenizer", path=True)
    data: str | None = setting(None, "prompt file, or hf:OWNER/NAME:SPLIT", path=True)
    output: str | None = setting(None, "run folder, new or empty; null picks a fresh runs/NAME")
    name: str = setting("run", "NAME of the default run folder; a recipe gives its own")
    steps: int = setting(100, "optimiser steps", above=0)
    batch_size: int = setting(64, "prompts, or an environment's tasks, per step", above=0)
    samples_per_prompt: int = setting(1, "responses to each prompt, or episodes of each task", above=0)
    micro_batch_tokens: int = setting(4096, "tokens per forward pass; sets memory, not the gradient", above=0)
    seed: int = setting(0, "seeds the order of prompts and the sampling", at_least=0)
    device: str = setting("auto", "a torch device; auto is cuda if there is one, or else cpu")
    precision: Literal["auto", "bf16", "fp32"] = setting("auto", "compute type; auto is bf16 where that is fast")
    prompts: PromptConfig = field(default_factory=PromptConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_method()

    def _check_method(self) -> None:
        coach, align = ([f"{name}." for name in side.sections()] for side in (CoachSections, AlignSections))
        coach_only = [*(name for name in coach if name not in ("coach.", "templates.")), "coach.replies"]
        coach_only += ["templates.advice", "templates.teacher", "templates.rubrics"]
        grading = ["grader.", "reward.", "columns.answer", "eval.samples", "eval.temperature"]
        divergence = ["loss.kind", "loss.temperature", "loss.top_k", "loss.approximate"]
        prompts = ["data", "eval.data", "columns.", "prompts.system", "prompts.suffix"]
        required, unused = {
            "opd": (["teacher", "data"], [*coach_only, *align]),
            "grpo": (["data", "grader.kind"], [*coach_only, *align, *divergence, "teacher", "reward.weight"]),
            "coach": (["data"], [*align, *grading]),
            "align": ([], [*coach, *grading, *prompts, "teacher"]),
        }[self.method]
        self.refuse_changes(unused, f"method is {self.method}")
        for key, spec in self.leaves():
            if key in required and attrgetter(key)(self) is None:
                raise missing(key, spec)
        if self.method in ("opd", "grpo"):
            self._check_reward()

    def _check_reward(self) -> None:
        rewarded = self.method == "grpo" or self.reward.weight > 0
        for names, idle, reason in (
            (["policy.", "reward."], not rewarded, "method is opd and reward.weight is 0"),
            (["policy.clip", "policy.dual_clip"], True, "each batch makes one update"),
            (["reward.weight", "columns.answer"], self.grader.kind is None, "grader.kind is not set"),
            (["coach.", "templates."], self.grader.kind != "judge", f"method is {self.method} and no judge grades"),
            (["eval.samples", "eval.temperature"], self.eval.prompts == 0, "eval.prompts is 0"),
        ):
            if idle:
                self.refuse_changes(names, reason)
        if rewarded and self.samples_per_prompt < 2:
            raise ValueError("task reward compares responses to one prompt: set samples_per_prompt to 2 or more")

    def step_seed(self, step: int) -> int:
        """What a step samples with. Every evaluation takes step 0's."""
        return random.Random(f"{self.seed}/{step}").getrandbits(63)

    def refuse_changes(self, names: list[str], reason: str) -> None:
        """Raises if one of these settings is not at its default. A name that ends in a dot is a whole section."""
        for key, spec in self.leaves():
            named = key in names or key.rpartition(".")[0] + "." in names
            if named and (value := attrgetter(key)(self)) != default_of(spec):
                raise ValueError(f"{key} is {value!r}, but it has no effect when {reason}")
