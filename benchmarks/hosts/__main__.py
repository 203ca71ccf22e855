"""Time a training step of TRL, Liger and verl, with their own losses and with opdkern's drop-ins."""

import argparse
import os
import sys
from functools import partial

import torch

from benchmarks import real_states, report
from benchmarks.hosts.job import Job
from benchmarks.hosts.measure import EXTRA_STEPS, HOSTS, Result, measure
from benchmarks.measure import in_own_process
from benchmarks.race import positive

HEADER = """\
| host | s a step | with opdkern | speed-up | default allocator, s | with opdkern | peak MiB | with opdkern |
|---|---:|---:|---:|---:|---:|---:|---:|"""


def line(host: str, own: Result, ours: Result) -> str:
    if missing := own.missing or ours.missing:
        return f"| {host} | not installed: {missing} |"
    cells = [f"{own.seconds:.2f}", f"{ours.seconds:.2f}", f"{own.seconds / ours.seconds:.2f}x"]
    cells += [f"{each.default_seconds:.2f}" for each in (own, ours)]
    cells += ["" if each.peak_bytes is None else f"{each.peak_bytes / 2**20:,.0f}" for each in (own, ours)]
    return f"| {host} | {' | '.join(cells)} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hosts", description=__doc__)
    add = parser.add_argument
    add("--hosts", nargs="+", choices=HOSTS, default=list(HOSTS), metavar="HOST", help="of: %(choices)s")
    add("--student", default=real_states.STUDENT, help="default: %(default)s")
    add("--teacher", default=real_states.TEACHER, help="default: %(default)s")
    add("--batch", type=positive, default=16, help="responses in a step (default: 16)")
    add("--tokens", type=positive, default=64, help="tokens in a response (default: 64)")
    add("--steps", type=positive, default=2, help=f"timed steps, after {EXTRA_STEPS} others (default: 2)")
    add("--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="of the weights (default: bfloat16)")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    job = Job(args.student, args.teacher, args.batch, args.tokens, args.dtype, args.device, args.steps + EXTRA_STEPS)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    environment = in_own_process(partial(report.environment, torch.device(job.device)))
    print(", ".join(f"{name}: {value}" for name, value in (vars(job) | environment).items()), end="\n\n")
    print(HEADER, flush=True)
    for host in args.hosts:
        own, ours = (in_own_process(partial(measure, host, job, drop_in)) for drop_in in (False, True))
        print(f"{host}: every step took {own.step_seconds}; with opdkern {ours.step_seconds}", file=sys.stderr)
        print(line(host, own, ours), flush=True)


if __name__ == "__main__":
    main()
