"""Time a training step of TRL, Liger and verl, with their own losses and with opdkern's drop-ins."""

import argparse
from functools import partial

from benchmarks.hosts.command import add_job_arguments, announce_job, measure_by_turns
from benchmarks.hosts.measure import HOSTS, Result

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
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=HOSTS, metavar="HOST", help="of: %(choices)s")
    add_job_arguments(parser, ["bf16", "mixed", "fp32"])
    args = parser.parse_args(argv)
    job = announce_job(args)
    print(HEADER, flush=True)
    for host in args.hosts:
        sides = {host: partial(HOSTS[host], drop_in=False), "with opdkern": partial(HOSTS[host], drop_in=True)}
        results = measure_by_turns(sides, job)
        own, ours = results[host], results["with opdkern"]
        print(line(host, own, ours), flush=True)


if __name__ == "__main__":
    main()
