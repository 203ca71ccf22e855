"""`opdkern report`."""

import argparse
from collections.abc import Sequence

from opdkern.cli import COMMANDS, fail
from opdkern.report.page import EXAMPLES, STEPS, write_report


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="opdkern report", description=COMMANDS["report"])
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, finished or not, or a folder of them")
    parser.add_argument(
        "--output", metavar="FILE", help="default: report.html, in the run's folder if there is one run"
    )
    for flag, default, purpose in (
        ("--steps", STEPS, "how many steps of each run show examples, besides those with alarms"),
        ("--examples", EXAMPLES, "most examples of a kind at each of those steps"),
    ):
        parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{purpose} (default {default})")
    given = parser.parse_args(argv)
    try:
        print(write_report(given.runs, given.output, steps=given.steps, examples=given.examples))
    except (ValueError, OSError) as error:
        return fail("report", error)
    return 0
