"""`opdkern eval`."""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack, closing

from opdkern.cli import FAILED, fail
from opdkern.cli.settings import parse_settings
from opdkern.methods.coach import CoachError
from opdkern.train.measure.benchmarks import Benchmark, Score, open_benchmark, temperature_of
from opdkern.train.measure.records import Records
from opdkern.train.measure.settings import EVAL_SETTINGS
from opdkern.train.measure.tables import score_table, summary_table


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="opdkern eval",
        usage="%(prog)s [RECIPE ...] [--models MODEL ...] [--data FILE] [--output DIR] [--SETTING VALUE ...]",
        description="Measure models on each recipe's held-out prompts or environment, or on all of --data.",
        allow_abbrev=False,
    )
    parser.add_argument("--models", metavar="MODEL", nargs="+", default=[], help="the default is the recipe's student")
    parser.add_argument("--output", metavar="DIR", help="a new or empty folder for the results and the responses")
    try:
        arguments, overrides = parse_settings(parser, argv, EVAL_SETTINGS, recipes="*")
        records, results = Records(arguments.output), []
        with ExitStack() as stack:
            benchmarks = [
                stack.enter_context(closing(open_benchmark(recipe, arguments.models, **overrides)))
                for recipe in arguments.recipe or [None]
            ]
            for benchmark in benchmarks:
                with closing(benchmark):  # frees a local judge before the next one loads
                    results.append((benchmark.config.name, _measure(benchmark, records)))
    except (ValueError, OSError) as error:
        return fail("eval", error)
    except CoachError as error:
        return fail("eval", error, FAILED)
    if len(results) > 1:
        print(summary_table(results))
    return 0


def _measure(benchmark: Benchmark, records: Records) -> list[Score]:
    config, scores = benchmark.config, []
    sampling = {"samples": config.eval.samples, "temperature": temperature_of(config)}
    sampling |= {"max_tokens": config.sampling.max_tokens, "seed": config.seed}
    shown = ", ".join(f"{name} {value}" for name, value in sampling.items())
    print(f"{config.name}: {benchmark.description}; {shown}", flush=True)
    try:
        for score in benchmark.run():
            names = {"benchmark": config.name, "model": score.model}
            records.add("results", [score.evaluation.metrics], **names, problems=len(score.grades), **sampling)
            records.add("samples", score.evaluation.samples, **names)
            scores.append(score)
    finally:
        if scores:
            print(f"\n{score_table(scores)}\n", flush=True)
    return scores
