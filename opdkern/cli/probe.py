"""`opdkern probe`."""

import argparse
from collections.abc import Sequence

from opdkern.cli import FAILED, fail
from opdkern.cli.settings import parse_settings
from opdkern.methods.coach import CoachError
from opdkern.train.measure.probe import Probe
from opdkern.train.measure.records import Records
from opdkern.train.measure.settings import PROBE_SETTINGS
from opdkern.train.measure.tables import probe_table


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="opdkern probe",
        usage="%(prog)s [RECIPE] [--student MODEL] [--teachers MODEL ...] [--data FILE] [--SETTING VALUE ...]",
        description="Sample the student once, and rank candidate teachers by informativeness and KL.",
        allow_abbrev=False,
    )
    parser.add_argument("--teachers", metavar="MODEL", nargs="+", default=[], help="the default is the recipe's")
    parser.add_argument("--output", metavar="DIR", help="a new or empty folder for the results and the responses")
    try:
        arguments, overrides = parse_settings(parser, argv, PROBE_SETTINGS, recipes="?")
        records, probe = Records(arguments.output), Probe(arguments.recipe, arguments.teachers, **overrides)
        print(f"{probe.description}; samples {probe.config.eval.samples}", flush=True)
        findings = probe.run()
        print(probe_table(findings))
        records.add("results", (candidate.record() for candidate in findings.candidates))
        records.add("results", ({"teacher": name, "refused": cause} for name, cause in findings.refused.items()))
        records.add("samples", findings.student.samples)
    except (ValueError, OSError) as error:
        return fail("probe", error)
    except CoachError as error:
        return fail("probe", error, FAILED)
    return 0
