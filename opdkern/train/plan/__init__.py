"""The memory that a recipe will take on each device, found without loading weights."""

import math
from dataclasses import dataclass

import torch

from opdkern.train.config import Config
from opdkern.train.data import prepare_data, read_data
from opdkern.train.hardware import choose_device, choose_dtype
from opdkern.train.loading import check_loading, student_dtype
from opdkern.train.plan.shapes import Shape
from opdkern.train.vocabulary import load_vocabulary

Sizes = dict[str, float]
_FP32 = 4


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes on one device, by what takes them."""

    assumptions: str
    always: Sizes
    sampling: Sizes
    update: Sizes
    host: Sizes  # what is offloaded, for each rank

    @property
    def peak(self) -> float:
        return sum(self.always.values()) + max(sum(self.sampling.values()), sum(self.update.values()))

    def __str__(self) -> str:
        stages = {"Always": self.always, "While sampling": self.sampling, "While updating": self.update}
        lines = [self.assumptions]
        for title, sizes in (stages | {"Offloaded to the host": self.host}).items():
            rows = [f"  {name:<26}{size / 2**30:8.2f} GiB" for name, size in sizes.items() if size]
            lines += [title, *rows] if rows else []
        return "\n".join([*lines, f"{'Estimated peak per device':<28}{self.peak / 2**30:8.2f} GiB"])


def plan_memory(config: Config, ranks: int = 1) -> MemoryPlan:
    """An estimate for a run in which every response reaches its limit. Only the models' configs are read."""
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, got {ranks}")
    check_loading(config)
    return _Planner(config, ranks).plan()


class _Planner:
    def __init__(self, config: Config, ranks: int) -> None:
        self.config, self.ranks, self.device = config, ranks, choose_device(config.device)
        self.dtype = choose_dtype(config.precision, self.device)
        self.narrow, self.sharded = self.dtype.itemsize, ranks > 1 or config.memory.offload
        self.prompt = config.prompts.max_tokens
        if config.method != "align":
            prompts, _ = prepare_data(config, load_vocabulary(config), *read_data(config))
            self.prompt = max(len(prompt.ids) for prompt in prompts)
        self.length = self.prompt + config.sampling.max_tokens
        self.rollouts = math.ceil(config.batch_size * config.samples_per_prompt / ranks)
        # FSDP2 hands the layers their weights in the compute type.
        self.student = Shape(config, "student", self.dtype if self.sharded else student_dtype(config, self.dtype))
        local = config.teacher and not config.teacher_server.url
        self.teacher = Shape(config, "teacher", self.dtype) if local else None

    def plan(self) -> MemoryPlan:
        config, student = self.config, self.student
        share = student.trained * _FP32 / self.ranks
        always: Sizes = {"frozen base weights": (student.weights - student.trained) * self.narrow}
        host: Sizes = {}
        (host if config.memory.offload else always).update({"trained weights": share, "optimiser": 2 * share})
        update = self._update(share)
        (host if config.memory.offload else update)["gradients"] = share

        if teacher := self.teacher:
            layers = (teacher.weights - teacher.outside_layers) * self.narrow
            always["teacher"] = teacher.outside_layers * self.narrow
            side = host if config.memory.teacher == "offloaded" else always
            side["teacher"] = side.get("teacher", 0) + layers / (1 if config.memory.teacher == "whole" else self.ranks)
        always["frozen copies of the student"] = self._frozen_copies() * student.trained * self.narrow
        if config.coach.model and not config.coach.url:
            always["coach"] = Shape(config, "coach.model", self.dtype).weights * self.narrow
        assumptions = (
            f"{self.ranks} x {self.device.type}, {str(self.dtype).removeprefix('torch.')}; prompts of {self.prompt} "
            f"tokens, and responses that all reach {config.sampling.max_tokens}"
        )
        return MemoryPlan(assumptions, always, self._sampling(), update, host)

    def _frozen_copies(self) -> int:
        config = self.config
        initial = config.policy.kl_coef or config.general.data
        if config.method == "coach" and config.feedback.kind != "context":
            initial = initial or not (config.coach.model or config.coach.url)
        teaches_itself = config.method == "coach" and config.feedback.kind != "score" and not config.teacher
        return bool(initial) + 1 if config.feedback.refresh_every else bool(initial or teaches_itself)

    def _sampling(self) -> Sizes:
        config, student = self.config, self.student
        copied = student.weights if config.sampler.engine == "vllm" else student.trained
        sizes: Sizes = {"sampler's weights": copied * self.narrow if self.sharded or self.narrow < _FP32 else 0}
        if config.sampler.url:
            return sizes
        rows = min(config.sampling.batch_size, self.rollouts)
        sizes["key-value cache"] = rows * self.length * student.cache_bytes(self.dtype)
        if config.sampler.engine == "vllm":
            if self.device.type == "cuda":  # it takes its share, whatever the batch needs
                total = torch.cuda.get_device_properties(self.device).total_memory
                sizes["key-value cache"] = config.sampler.memory * total
            return sizes
        return sizes | {"logits": rows * student.head[0] * 4 * _FP32}

    def _update(self, gradients: float) -> Sizes:
        config, student = self.config, self.student
        together = min(self.rollouts, max(1, config.micro_batch_tokens // self.length))
        several = together < self.rollouts or config.method == "align"
        accumulates = several or self.sharded
        passes = student.pass_bytes(together, self.length, self.dtype, accumulates=accumulates)
        sizes: Sizes = {"activations": max(0, passes - (0 if accumulates else gradients))}
        if self.sharded:
            gathered = (2 * student.layer + student.outside_layers) * student.trained / student.weights
            sizes["gathered layers"] = gathered * (2 * self.narrow + _FP32)
        if self.teacher and config.memory.teacher != "whole":
            sizes["teacher's gathered layers"] = 2 * self.teacher.layer * self.narrow

        # Tiles of both models' logits and of their gradient, and the fp32 sum of the head's gradient.
        vocab, width = student.head
        scored = together * config.sampling.max_tokens
        rows = min(scored, 1024 if self.device.type == "cuda" else 256)
        head_sum = 0 if config.lora.rank else min(vocab * width * _FP32, scored * vocab * self.narrow)
        return sizes | {"loss workspace": rows * vocab * (2 * _FP32 + self.narrow) + head_sum}
