"""What the commands that time whole steps have in common."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch

from benchmarks import real_states, report
from benchmarks.hosts.job import Job
from benchmarks.hosts.measure import EXTRA_STEPS, Result, measure
from benchmarks.measure import in_own_process
from benchmarks.race import positive


def add_job_arguments(parser: argparse.ArgumentParser, precisions: Sequence[str]) -> None:
    add = parser.add_argument
    add("--student", default=real_states.STUDENT, help="default: %(default)s")
    add("--teacher", default=real_states.TEACHER, help="default: %(default)s")
    add("--batch", type=positive, default=16, help="responses in a step (default: 16)")
    add("--tokens", type=positive, default=64, help="tokens in a response (default: 64)")
    add("--steps", type=positive, default=2, help=f"timed steps, after {EXTRA_STEPS} others (default: 2)")
    add("--precision", choices=precisions, default=precisions[0], help="mixed is fp32 weights under bf16 autocast")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")


def announce_job(args: argparse.Namespace) -> Job:
    """The job that the options ask for, which is printed with the hardware and versions."""
    job = Job(
        args.student, args.teacher, args.batch, args.tokens, args.precision, args.device, args.steps + EXTRA_STEPS
    )
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    environment = in_own_process(partial(report.environment, torch.device(job.device)))
    print(", ".join(f"{name}: {value}" for name, value in (vars(job) | environment).items()), end="\n\n")
    return job


def measure_apart(name: str, train: Callable[..., None], job: Job) -> Result:
    result = in_own_process(partial(measure, train, job))
    print(f"{name}: the steps took {[round(seconds, 2) for seconds in result.step_seconds]} s", file=sys.stderr)
    return result
