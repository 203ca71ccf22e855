"""`opdkern train`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from opdkern.cli import FAILED, fail
from opdkern.cli.settings import parse_settings
from opdkern.methods.coach import CoachError
from opdkern.rollout import ranks
from opdkern.rollout.endpoint import ServerError
from opdkern.train import Trainer, load_recipe
from opdkern.train.folder import CONFIG
from opdkern.train.hardware import launched_ranks
from opdkern.train.plan import plan_memory
from opdkern.train.recipe import SETTINGS


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="opdkern train",
        usage="%(prog)s RECIPE [--output DIR] [--steps N] [--data FILE] [--resume] [--dry-run] [--SETTING VALUE ...]",
        description="Run a recipe. A flag overrides the recipe, which overrides the defaults below.",
        allow_abbrev=False,
    )
    parser.add_argument("--resume", action="store_true", help="continue the run in --output, or the latest of its name")
    parser.add_argument("--dry-run", action="store_true", help="print the memory plan, and load no weights")
    parser.add_argument("--ranks", type=int, metavar="N", help="with --dry-run: plan for this many devices")
    # Only set-up errors and a failing coach or server are the user's to fix. Any other keeps its traceback.
    try:
        arguments, overrides = parse_settings(parser, argv, SETTINGS)
        if arguments.resume and (recipe := Path(arguments.recipe)).name == CONFIG:
            overrides.setdefault("output", str(recipe.parent))
        config = load_recipe(arguments.recipe, **overrides)
        if arguments.dry_run:
            print(plan_memory(config, launched_ranks() if arguments.ranks is None else arguments.ranks))
            return 0
        if arguments.ranks is not None:
            raise ValueError("--ranks acts only with --dry-run; to train on several devices, start with torchrun")
        trainer = Trainer(config, resume=arguments.resume)
    except (ValueError, OSError) as error:
        return fail("train", error)
    student = trainer.pair.student
    where = f"{str(student.dtype).removeprefix('torch.')} on {student.device}; writing to {trainer.folder.path}"
    resumed = f"\nResuming after step {trainer.progress.step}" if trainer.progress.step else ""
    _say(f"{trainer.experiment.description}; {where}{resumed}")
    try:
        _say("\n" + trainer.run().summary())
    except (CoachError, ServerError) as error:
        return fail("train", error, FAILED)
    return 0


def _say(text: str) -> None:
    if ranks.index() == 0:
        print(text, flush=True)
