"""`opdkern rubrics`."""

import argparse
from collections.abc import Sequence

from opdkern.cli import FAILED, fail
from opdkern.cli.settings import parse_settings
from opdkern.methods.coach import CoachError
from opdkern.train import load_recipe
from opdkern.train.experiments.coach_rubrics import FLAGS, write_rubrics


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="opdkern rubrics",
        usage="%(prog)s RECIPE --data FILE --output FILE.jsonl [--SETTING VALUE ...]",
        description="Copy a prompt file, adding rubrics from the recipe's coach. Run it again to resume.",
        allow_abbrev=False,
    )
    parser.add_argument("--output", metavar="FILE", required=True, help="the .jsonl file to write or continue")
    try:
        arguments, overrides = parse_settings(parser, argv, FLAGS)
        tally = write_rubrics(load_recipe(arguments.recipe, **overrides), arguments.output)
    except (ValueError, OSError) as error:
        return fail("rubrics", error)
    except CoachError as error:
        return fail("rubrics", error, FAILED)
    print(tally)
    return FAILED if tally.failures else 0
