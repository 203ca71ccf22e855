"""`opdkern train`."""

import argparse
from collections.abc import Sequence

from opdkern.cli import FAILED, fail
from opdkern.cli.settings import parse_settings
from opdkern.train import Trainer, load_recipe
from opdkern.train.recipe import SETTINGS


def run(argv: Sequence[str]) -> int:
    from opdkern.methods.coach import CoachError

    parser = argparse.ArgumentParser(
        prog="opdkern train",
        usage="%(prog)s RECIPE [--output DIR] [--steps N] [--data FILE] [--SETTING VALUE ...]",
        description="Run a recipe. A flag overrides the recipe, which overrides the defaults below.",
        allow_abbrev=False,
    )
    # Only set-up errors and a failing coach are the user's to fix. Any other keeps its traceback.
    try:
        arguments, overrides = parse_settings(parser, argv, SETTINGS)
        trainer = Trainer(load_recipe(arguments.recipe, **overrides))
    except (ValueError, OSError) as error:
        return fail("train", error)
    student = trainer.pair.student
    where = f"{str(student.dtype).removeprefix('torch.')} on {student.device}; writing to {trainer.folder.path}"
    print(f"{trainer.experiment.description}; {where}", flush=True)
    try:
        print("\n" + trainer.run().summary())
    except CoachError as error:
        return fail("train", error, FAILED)
    return 0
