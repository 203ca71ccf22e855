"""Race each loss, forward and backward, against its peers. Exits with 1 if opdkern fails or is wrong."""

import argparse
import json
import signal
import sys
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.losses import LOSSES
from benchmarks.measure import Row, Setup, in_own_process, measure, save_batch, save_reference
from benchmarks.states import REAL, SHAPES, has_fast_bf16

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def positive(text: str) -> int:
    if int(text) <= 0:
        raise argparse.ArgumentTypeError(f"must be positive, got {text}")
    return int(text)


def add_problem_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--losses", nargs="+", choices=LOSSES, default=LOSSES, metavar="LOSS", help="of: %(choices)s")
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help="of: %(choices)s")
    add("--tokens", nargs="+", type=positive, default=[2048], help="token counts (default: 2048)")
    add("--states", choices=(*REAL, *SHAPES), default="real", help="real SmolLM2 states (default), or synthetic")
    add("--dtype", choices=DTYPES, help="default: bf16, or fp32 on a CPU that would emulate it")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")


def checked_problem(parser: argparse.ArgumentParser, args: argparse.Namespace) -> argparse.Namespace:
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device")
    for name in args.contenders or ():
        if not set(args.losses) & set(CONTENDERS[name].losses):
            parser.error(f"--contenders {name}: it has only these losses: {', '.join(CONTENDERS[name].losses)}")
    args.dtype = args.dtype or ("bf16" if has_fast_bf16(args.device) else "fp32")
    if not args.contenders:
        args.contenders = [name for name, each in CONTENDERS.items() if args.device == "cuda" or not each.needs_gpu]
    return args


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add_problem_arguments(parser)
    add = parser.add_argument
    add("--max-workspace", nargs="+", type=positive, default=[], metavar="MIB", help="adds a row of opdkern for each")
    add("--seconds", type=float, default=2.0, help="how long to repeat each timing (default: 2)")
    add("--no-reference", action="store_true", help="leave out the errors: fp64 is slow for many tokens on a CPU")
    add("--json", type=Path, metavar="FILE", help="also save the rows, hardware and versions")
    args = checked_problem(parser, parser.parse_args(argv))
    if args.max_workspace and "opdkern" not in args.contenders:
        parser.error("--max-workspace: it applies to opdkern, which is not among --contenders")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    device, dtype, with_reference = torch.device(args.device), DTYPES[args.dtype], not args.no_reference
    settings = {"states": args.states, "dtype": args.dtype, "device": args.device}
    environment = in_own_process(partial(report.environment, device))
    print(", ".join(f"{name}: {value}" for name, value in (settings | environment).items()), end="\n\n", flush=True)

    rows: list[Row] = []
    with tempfile.TemporaryDirectory(prefix="opdkern-race-") as folder:
        for tokens in args.tokens:
            setup = Setup(args.states, tokens, dtype, device, args.seconds, with_reference, Path(folder))
            in_own_process(partial(save_batch, setup))
            for loss in args.losses:
                entries = [Row(loss, tokens, name) for name in args.contenders if loss in CONTENDERS[name].losses]
                entries += [Row(loss, tokens, "opdkern", mebibytes << 20) for mebibytes in args.max_workspace]
                if not entries:
                    continue
                if with_reference:
                    in_own_process(partial(save_reference, setup, loss))
                for entry in entries:
                    print(f"measuring {loss}, {tokens} tokens: {report.label(entry)}", file=sys.stderr, flush=True)
                    rows.append(measure(setup, entry))
                    if args.json:  # After every row, so that a race cut short keeps what it has.
                        saved = {"settings": settings, "environment": environment, "rows": [*map(asdict, rows)]}
                        args.json.parent.mkdir(parents=True, exist_ok=True)
                        args.json.write_text(json.dumps(saved, indent=1))
                print(report.table(rows[-len(entries) :]), flush=True)
    return int(any(report.problem(row) for row in rows if row.contender in OURS))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a stopped race removes its large files.
    sys.exit(main())
