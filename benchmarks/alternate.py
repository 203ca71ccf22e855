"""Time the race's contenders by turns in one process, so that a machine whose speed drifts treats them alike."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch

from benchmarks import memory, race, report
from benchmarks.contenders import CONTENDERS
from benchmarks.losses import forward_backward, operands
from benchmarks.measure import settle_heap, timed
from benchmarks.states import make_batch

# A turn is one call, or the median of as many short ones as fit in this.
TURN_SECONDS = 0.05


def take_turn(call: Callable[[], object], device: torch.device) -> float:
    samples: list[float] = []
    while sum(samples) < TURN_SECONDS:
        samples.append(timed(call, device)[0])
    return statistics.median(samples)


def take_turns(calls: list[Callable[[], object]], device: torch.device) -> list[float]:
    return [take_turn(call, device) for call in calls]


def print_table(turns: dict[str, list[float]]) -> None:
    first, first_turns = next(iter(turns.items()))
    print(f"| contender | ms | time / {first}'s | its range over rounds |\n| --- | ---: | ---: | ---: |")
    for name, seconds in turns.items():
        ratios = [each / base for each, base in zip(seconds, first_turns, strict=True)]
        median, spread = statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {statistics.median(seconds) * 1e3:,.3f} | {median:.2f} | {spread} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.alternate", description=__doc__)
    race.add_problem_arguments(parser)
    parser.add_argument("--rounds", type=race.positive, default=7, help="default: %(default)s")
    args = race.checked_problem(parser, parser.parse_args(argv))
    device = torch.device(args.device)
    print(", ".join(f"{name}: {value}" for name, value in report.environment(device).items()))
    for tokens in args.tokens:
        batch = make_batch(args.states, tokens, race.DTYPES[args.dtype], device)
        for loss in args.losses:
            inputs = operands(loss, batch)
            calls = {
                name: partial(forward_backward, CONTENDERS[name].build(loss), loss, inputs)
                for name in args.contenders
                if loss in CONTENDERS[name].losses
            }
            if not calls:
                continue
            torch.compiler.reset()
            play_round = partial(take_turns, list(calls.values()), device)
            if memory.HAS_GLIBC:
                settle_heap(play_round, device, memory.ResidentMeter())
            else:
                play_round()
            rounds = [play_round() for _ in range(args.rounds)]
            print(f"\n### {loss}, {args.states}, {tokens:,} tokens\n")
            print_table({name: [turns[place] for turns in rounds] for place, name in enumerate(calls)})


if __name__ == "__main__":
    main()
