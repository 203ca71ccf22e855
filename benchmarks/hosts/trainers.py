"""TRL's whole step: sampling, scoring, backward and the optimiser."""

import importlib
import tempfile
from typing import Any

from benchmarks.hosts.job import Job, Tick


def distillation(job: Job, drop_in: bool, tick: Tick) -> None:
    _train("Distillation", job, drop_in, tick, teacher_model=job.load(job.teacher))


def grpo(job: Job, drop_in: bool, tick: Tick) -> None:
    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [len(set(ids)) / len(ids) for ids in completion_ids]

    _train("GRPO", job, drop_in, tick, reward_funcs=reward)


def _train(method: str, job: Job, drop_in: bool, tick: Tick, **arguments: Any) -> None:
    import datasets
    import transformers
    import trl

    class Ticks(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            tick()

        on_step_end = on_train_begin

    trainer_type = getattr(importlib.import_module("opdkern.integrations.trl") if drop_in else trl, f"{method}Trainer")
    chats = [{"prompt": [{"role": "user", "content": text}]} for text in job.prompts(job.batch * job.steps)]
    with tempfile.TemporaryDirectory() as folder:
        config = getattr(trl, f"{method}Config")(
            folder,
            max_steps=job.steps,
            per_device_train_batch_size=job.batch,
            max_completion_length=job.tokens,
            generation_kwargs={"min_new_tokens": job.tokens},  # So that every step does the same work.
            use_cpu=job.device == "cpu",
            bf16=job.dtype == "bfloat16",
            # That padding is for cuDNN. On a CPU TRL would project it and we would not, which would flatter us.
            pad_to_multiple_of=None,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **({"num_generations": min(job.batch, 8)} if method == "GRPO" else {}),
        )
        dataset = datasets.Dataset.from_list(chats)
        trainer_type(
            job.load(job.student), args=config, train_dataset=dataset, callbacks=[Ticks()], **arguments
        ).train()
