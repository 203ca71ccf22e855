"""The `opdkern` command."""

import argparse
import io
import json
import platform
import sys
from collections.abc import Collection, Sequence
from dataclasses import MISSING
from importlib import import_module, metadata
from typing import Any

import torch

import opdkern
from opdkern import kernels
from opdkern.kernels import credit

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="opdkern", description="On-policy distillation on fused losses.")
    parser.add_argument("--version", action="version", version=f"opdkern {opdkern.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    # These two parse their own arguments: listing them needs the `train` extra, which `doctor` must do without.
    commands.add_parser("train", help="distil a teacher into a student", add_help=False)
    commands.add_parser("rubrics", help="have a coach write rubrics for prompts that have none", add_help=False)
    commands.add_parser("doctor", help="print versions, and the back end that each device gets")
    known, rest = parser.parse_known_args(argv)
    if known.command == "doctor":
        parser.parse_args(argv)
        return doctor()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write characters that the console lacks
    try:
        import_module("opdkern.train")
    except ModuleNotFoundError as error:
        return _fail(known.command, error)
    from opdkern.methods.coach import CoachError

    try:
        return train(rest) if known.command == "train" else rubrics(rest)
    except CoachError as error:
        return _fail(known.command, error, FAILED)
    except KeyboardInterrupt:
        return INTERRUPTED


def doctor() -> int:
    rows = {"opdkern": opdkern.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "transformers"):
        try:
            rows[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            rows[package] = "not installed"
    rows["platform"] = platform.platform()

    devices = {"cpu": f"{torch.get_num_threads()} threads"}
    devices |= {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    if torch.backends.mps.is_available():
        devices["mps"] = "Apple GPU"
    status = 0
    for device, description in devices.items():
        try:
            rows[device] = f"{description}; {kernels.explain(torch.device(device))}"
            if device != "cpu":
                rows[device] += f"; span credit by {credit.explain(torch.device(device))}"
        except (ValueError, RuntimeError) as error:  # a back end was forced that cannot run
            rows[device], status = f"{description}; error: {error}", 1
    if not torch.cuda.is_available():
        rows["cuda"] = "no device found" if torch.backends.cuda.is_built() else "not in this build of torch"
    print("\n".join(f"{name:<14}{value}" for name, value in rows.items()))
    return status


def train(argv: Sequence[str]) -> int:
    from opdkern.train import Trainer, load_recipe
    from opdkern.train.recipe import SETTINGS

    parser = argparse.ArgumentParser(
        prog="opdkern train",
        usage="%(prog)s RECIPE [--output DIR] [--steps N] [--data FILE] [--SETTING VALUE ...]",
        description="Run a recipe. A flag overrides the recipe, which overrides the defaults below.",
        allow_abbrev=False,
    )
    # Only set-up errors and a failing coach are the user's to fix. Any other keeps its traceback.
    try:
        recipe, overrides = _parse_settings(parser, argv, SETTINGS)
        trainer = Trainer(load_recipe(recipe, **overrides))
    except (ValueError, OSError) as error:
        return _fail("train", error)
    student = trainer.pair.student
    where = f"{str(student.dtype).removeprefix('torch.')} on {student.device}; writing to {trainer.folder.path}"
    print(f"{trainer.experiment.description}; {where}", flush=True)
    print("\n" + trainer.run().summary())
    return 0


def rubrics(argv: Sequence[str]) -> int:
    from opdkern.train import load_recipe
    from opdkern.train.experiments.coach_rubrics import FLAGS, write_rubrics

    parser = argparse.ArgumentParser(
        prog="opdkern rubrics",
        usage="%(prog)s RECIPE --data FILE --output FILE.jsonl [--SETTING VALUE ...]",
        description="Copy a prompt file, adding rubrics from the recipe's coach. Run it again to resume.",
        allow_abbrev=False,
    )
    parser.add_argument("--output", metavar="FILE", required=True, help="the .jsonl file to write or continue")
    try:
        recipe, overrides = _parse_settings(parser, argv, FLAGS)
        output = overrides.pop("output")
        tally = write_rubrics(load_recipe(recipe, **overrides), output)
    except (ValueError, OSError) as error:
        return _fail("rubrics", error)
    print(tally)
    return FAILED if tally.failures else 0


def _parse_settings(
    parser: argparse.ArgumentParser, argv: Sequence[str], keys: Collection[str]
) -> tuple[str, dict[str, Any]]:
    """The recipe, and the flags that were given, with one on offer for each of `keys`."""
    from opdkern.train.recipe import SETTINGS, SHIPPED, check_name, parse_yaml
    from opdkern.train.schema import alternatives, default_of, describe

    parser.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or one of: {', '.join(SHIPPED)}")
    for key in keys:
        spec = SETTINGS[key]
        default = "required" if default_of(spec) is MISSING else f"default {json.dumps(default_of(spec))}"
        text = f"{spec.metadata['help']} ({describe(spec.type)}; {default})"
        parser.add_argument(f"--{key}", metavar="VALUE", default=argparse.SUPPRESS, help=text)

    # Checked here because argparse would neither suggest a name nor take --batch-size for --batch_size.
    words = []
    for word in argv:
        if word.startswith("--") and word != "--help":
            name, equals, value = word[2:].partition("=")
            check_name(name := name.replace("-", "_"))
            word = f"--{name}{equals}{value}"
        words.append(word)

    overrides = vars(parser.parse_args(words))
    recipe = overrides.pop("recipe")
    for key, text in overrides.items():
        if str not in alternatives(SETTINGS[key].type) or text == "null":  # a folder may be called 2027
            overrides[key] = parse_yaml(text, f"--{key} {text}")
    return recipe, overrides


def _fail(command: str, error: Exception, status: int = BAD_INPUT) -> int:
    print(f"opdkern {command}: error: {error}", file=sys.stderr)
    return status
