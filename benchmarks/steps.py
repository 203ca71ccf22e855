"""Race a whole training step of opdkern's trainer against TRL's and against a plain loop."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.hosts import trainers
from benchmarks.hosts.command import add_job_arguments, announce_job, measure_by_turns
from benchmarks.hosts.job import Job, Tick
from benchmarks.hosts.measure import Result
from benchmarks.memory import hold_in_memory
from opdkern.train import Trainer, load_recipe


def plain_loop(job: Job, tick: Tick) -> None:
    """`generate`, and eager reverse KL on the responses' logits."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job.student, padding_side="left")
    student, teacher = job.load_student(), job.load_teacher()
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-6, fused=True)
    chats = [[{"role": "user", "content": text}] for text in job.prompts(job.batch * job.steps)]
    tick()
    for start in range(0, len(chats), job.batch):
        batch = chats[start : start + job.batch]
        prompts = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
        lengths = {"min_new_tokens": job.tokens, "max_new_tokens": job.tokens}
        with job.autocast():
            ids = student.eval().generate(**prompts.to(job.device), **lengths, do_sample=True, top_k=0)[:, :-1]
        mask = torch.nn.functional.pad(prompts.attention_mask, (0, job.tokens - 1), value=1)
        inputs = {"attention_mask": mask, "logits_to_keep": job.tokens, "use_cache": False}
        logq = teacher(ids, **inputs).logits.float().log_softmax(-1)
        with job.autocast():
            logp = student.train()(ids, **inputs).logits.float().log_softmax(-1)
        loss = (logp.exp() * (logp - logq)).sum(-1).mean()
        del logp, logq
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick()


def our_trainer(job: Job, tick: Tick, *, method: str, approximate: bool = False) -> None:
    settings: dict[str, Any] = {"loss.approximate": True} if approximate else {}
    if method == "grpo":
        settings |= {"grader.kind": "function", "grader.function": "benchmarks.hosts.trainers:text_length"}
        settings |= {"batch_size": job.batch // job.group_size, "samples_per_prompt": job.group_size}
    else:
        settings |= {"teacher": job.teacher, "batch_size": job.batch, "loss.kind": "reverse_kl"}
    settings |= {"student": job.student, "device": job.device, "sampling.max_tokens": job.tokens}
    settings |= {"precision": "fp32" if job.precision == "fp32" else "bf16", "method": method}
    settings |= {"memory.activation_checkpointing": job.checkpointing}
    with tempfile.TemporaryDirectory() as name:
        Path(name, "prompts.txt").write_text("\n".join(job.prompts(job.batch * job.steps)))
        (recipe := Path(name, "step.yaml")).write_text("{data: prompts.txt, eval.prompts: 0, optimizer.lr: 1e-6}")
        trainer = Trainer(load_recipe(recipe, output=f"{name}/run", **settings))
        for model in filter(None, (trainer.pair.student, trainer.pair.teacher)):
            hold_in_memory(model.root)  # type: ignore[union-attr]
        trainer.experiment.engine.stop_ids = ()  # type: ignore[attr-defined]  # so that every step does the same work
        trainer.experiment.start(trainer.folder)
        tick()
        for step in range(1, job.steps + 1):
            metrics = trainer.step(step)
            tick()
            print({name: round(value, 2) for name, value in metrics.items() if "time/" in name}, file=sys.stderr)


CONTENDERS: dict[str, dict[str, Callable[..., None]]] = {
    "opd": {
        "opdkern": partial(our_trainer, method="opd"),
        "opdkern-approximate": partial(our_trainer, method="opd", approximate=True),
        "plain": plain_loop,
        "trl": partial(trainers.distillation, drop_in=False),
    },
    "grpo": {"opdkern": partial(our_trainer, method="grpo"), "trl": partial(trainers.grpo, drop_in=False)},
}


def line(method: str, name: str, result: Result) -> str:
    if result.missing:
        return f"| {method} | {name} | not installed: {result.missing} |"
    peak = "" if result.peak_bytes is None else f"{result.peak_bytes / 2**20:,.0f}"
    return f"| {method} | {name} | {result.seconds:.2f} | {result.default_seconds:.2f} | {peak} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS["opd"], default=["opdkern", "plain", "trl"])
    add_job_arguments(parser, ["mixed", "fp32"])
    args = parser.parse_args(argv)
    job = announce_job(args)
    print("| method | contender | s a step | default allocator, s | peak MiB |\n|---|---|---:|---:|---:|", flush=True)
    for method in args.methods:
        chosen = {name: train for name, train in CONTENDERS[method].items() if name in args.contenders}
        for name, result in measure_by_turns(chosen, job).items():
            print(line(method, name, result), flush=True)


if __name__ == "__main__":
    main()
