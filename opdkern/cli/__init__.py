"""The `opdkern` command. Each subcommand is a module here, with `run(argv)`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import opdkern

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
COMMANDS = {
    "train": "run a recipe",
    "eval": "measure one model, or several side by side",
    "probe": "rank candidate teachers before paying for a run",
    "rubrics": "have a coach write rubrics for prompts that have none",
    "report": "write one HTML page about some runs",
    "doctor": "print versions, and the back end that each device gets",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="opdkern", description="On-policy distillation on fused losses.")
    parser.add_argument("--version", action="version", version=f"opdkern {opdkern.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    # Each parses its own arguments: listing them needs the `train` extra, which `doctor` must do without.
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose, add_help=False)
    known, rest = parser.parse_known_args(argv)
    if known.command != "train" and os.environ.get("WORLD_SIZE", "1") != "1":
        return fail(known.command, ValueError(f"it runs in one process, but WORLD_SIZE is {os.environ['WORLD_SIZE']}"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write characters that the console lacks
    try:
        command = import_module(f"{__name__}.{known.command}")
    except ModuleNotFoundError as error:
        return fail(known.command, error)
    try:
        return command.run(rest)
    except KeyboardInterrupt:
        return INTERRUPTED


def fail(command: str, error: Exception, status: int = BAD_INPUT) -> int:
    print(f"opdkern {command}: error: {error}", file=sys.stderr)
    return status
