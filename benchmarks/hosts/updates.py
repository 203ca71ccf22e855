"""Liger has no trainer, and verl's needs a GPU. Their step is one update on fixed text, without sampling."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.hosts.job import Job, Tick

# The student, its input ids and their next tokens -> the loss.
_Loss = Callable[[Any, Tensor, Tensor], Tensor]


def liger_jsd(job: Job, drop_in: bool, tick: Tick, *, hard: float) -> None:
    jsd = _liger(drop_in).LigerFusedLinearJSDLoss(weight_hard_loss=hard, weight_soft_loss=1 - hard)
    teacher = job.load_teacher()

    def loss(student: Any, ids: Tensor, labels: Tensor) -> Tensor:
        hidden, target = (_states(model, ids).flatten(0, 1) for model in (student, teacher))
        return jsd(hidden, student.lm_head.weight, target, teacher.lm_head.weight, labels.flatten())

    _update(job, loss, tick)


def liger_grpo(job: Job, drop_in: bool, tick: Tick) -> None:
    # One chunk is Liger's fastest setting: each further one adds a whole weight gradient.
    grpo = _liger(drop_in).LigerFusedLinearGRPOLoss(
        beta=0.0, use_ref_model=False, chunk_size=1 if drop_in else job.batch
    )

    def loss(student: Any, ids: Tensor, labels: Tensor) -> Tensor:
        return grpo(_states(student, ids), student.lm_head.weight, labels, torch.ones_like(ids), _advantages(ids))[0]

    _update(job, loss, tick)


def verl_grpo(job: Job, drop_in: bool, tick: Tick) -> None:
    from verl.models.transformers.dense_common import forward_with_torch_backend
    from verl.trainer.ppo.core_algos import get_policy_loss_fn
    from verl.workers.config import ActorConfig

    if drop_in:
        importlib.import_module("opdkern.integrations.verl")
    actor = ActorConfig(strategy="fsdp2", rollout_n=1, ppo_micro_batch_size_per_gpu=job.batch)

    def loss(student: Any, ids: Tensor, labels: Tensor) -> Tensor:
        logprobs = forward_with_torch_backend(student, ids, shift_labels=labels, use_cache=False).log_probs
        advantages, mask = _advantages(ids)[:, None].expand_as(ids), torch.ones_like(ids, dtype=torch.bool)
        return get_policy_loss_fn("vanilla")(logprobs.detach(), logprobs, advantages, mask, "token-mean", actor)[0]

    _update(job, loss, tick)


def _liger(drop_in: bool) -> Any:
    return importlib.import_module("opdkern.integrations.liger" if drop_in else "liger_kernel.chunked_loss")


def _states(model: Any, ids: Tensor) -> Tensor:
    return model.base_model(ids, use_cache=False).last_hidden_state


def _advantages(ids: Tensor) -> Tensor:
    return torch.linspace(-1, 1, len(ids), device=ids.device)


def _update(job: Job, loss: _Loss, tick: Tick) -> None:
    from transformers import AutoTokenizer

    count = job.batch * (job.tokens + 1)
    text = AutoTokenizer.from_pretrained(job.student)(" ".join(job.prompts(count)), truncation=True, max_length=count)
    ids = torch.tensor(text.input_ids, device=job.device).view(job.batch, -1)
    student = job.load_student().train()
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-6, fused=True)
    tick()
    for _ in range(job.steps):
        with job.autocast():
            value = loss(student, ids[:, :-1], ids[:, 1:].contiguous())
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        tick()
