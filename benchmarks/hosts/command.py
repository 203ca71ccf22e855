"""What the commands that time whole steps have in common."""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from multiprocessing.connection import Connection

import torch

from benchmarks import real_states, report
from benchmarks.hosts.job import Job
from benchmarks.hosts.measure import EXTRA_STEPS, Result, measure
from benchmarks.measure import in_own_process
from benchmarks.race import positive
from benchmarks.states import has_fast_bf16


def add_job_arguments(parser: argparse.ArgumentParser, precisions: Sequence[str]) -> None:
    add = parser.add_argument
    add("--student", default=real_states.STUDENT, help="default: %(default)s")
    add("--teacher", default=real_states.TEACHER, help="default: %(default)s")
    add("--batch", type=positive, default=16, help="responses in a step (default: 16)")
    add("--tokens", type=positive, default=64, help="tokens in a response (default: 64)")
    add("--steps", type=positive, default=3, help=f"timed steps, after {EXTRA_STEPS} others (default: 3)")
    add("--precision", choices=precisions, help="mixed is fp32 weights under bf16 autocast")
    parser.set_defaults(bf16_precision=precisions[0])
    add("--checkpointing", action="store_true", help="recompute activations, which is leaner and slower")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")


def announce_job(args: argparse.Namespace) -> Job:
    """The job that the options ask for, which is printed with the hardware and versions."""
    args.precision = args.precision or (args.bf16_precision if has_fast_bf16(args.device) else "fp32")
    job = Job(**{each.name: getattr(args, each.name) for each in fields(Job)} | {"steps": args.steps + EXTRA_STEPS})
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    environment = in_own_process(partial(report.environment, torch.device(job.device)))
    print(", ".join(f"{name}: {value}" for name, value in (vars(job) | environment).items()), end="\n\n")
    return job


def measure_by_turns(trainers: Mapping[str, Callable[..., None]], job: Job) -> dict[str, Result]:
    """Each has its own process, and they take a step each in turn, so that a machine's drift treats them alike."""
    context, waiting, results = multiprocessing.get_context("spawn"), {}, {}
    for name, train in trainers.items():
        waiting[name], theirs = context.Pipe()
        context.Process(target=_play, args=(train, job, theirs), name=name, daemon=True).start()
        theirs.close()
    while waiting:
        for name, pipe in list(waiting.items()):
            try:
                pipe.send("go")
                result = pipe.recv()
            except (EOFError, ConnectionError):
                raise SystemExit(f"{name} failed, or ran out of memory") from None
            if result:
                results[name] = result
                del waiting[name]
                print(f"{name}: its steps took {[round(each, 2) for each in result.step_seconds]} s", file=sys.stderr)
    return results


def _play(train: Callable[..., None], job: Job, pipe: Connection) -> None:
    def await_turn() -> None:
        pipe.send(None)
        pipe.recv()

    pipe.recv()
    pipe.send(measure(train, job, await_turn))
