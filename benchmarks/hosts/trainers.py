"""TRL's whole step: sampling, scoring, backward and the optimiser."""

import importlib
import tempfile
from typing import Any

from benchmarks.hosts.job import Job, Tick


def distillation(job: Job, drop_in: bool, tick: Tick) -> None:
    _train("Distillation", job, drop_in, tick, {}, teacher_model=job.load_teacher())


def grpo(job: Job, drop_in: bool, tick: Tick) -> None:
    _train("GRPO", job, drop_in, tick, {"num_generations": job.group_size}, reward_funcs=text_length)


def text_length(completions: list[Any], **_: Any) -> list[float]:
    """A reward that differs between responses, and costs nothing."""
    return [len(str(completion)) % 100 / 100 for completion in completions]


def _train(method: str, job: Job, drop_in: bool, tick: Tick, settings: dict[str, Any], **arguments: Any) -> None:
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
            bf16=job.precision != "fp32",
            # That padding is for cuDNN. On a CPU TRL would project it and we would not, which would flatter us.
            pad_to_multiple_of=None,
            gradient_checkpointing=job.checkpointing,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        dataset = datasets.Dataset.from_list(chats)
        trainer_type(job.load_student(), args=config, train_dataset=dataset, callbacks=[Ticks()], **arguments).train()
