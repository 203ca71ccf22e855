"""Time AlignOPSD's matching, rectification and credit beside their floor and the plain PyTorch reference."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import opdkern
from benchmarks import report
from benchmarks.measure import timed
from benchmarks.race import positive
from opdkern.ops.align import reference

SOURCES = 3
PAPER_SIZES = {"tasks": 16, "rollouts": 8, "turns": 50, "tokens": 512, "width": 1024}


class Problem:
    """Thinking that stays on one of a few decisions for a few turns, so that there are matches and cuts."""

    def __init__(self, tasks: int, rollouts: int, turns: int, tokens: int, width: int, device: torch.device) -> None:
        torch.manual_seed(0)
        total = tasks * rollouts * turns
        self.lengths = [[turns] * rollouts] * tasks
        with device:
            decisions = torch.randn(24, width)[(torch.rand(total) < 0.25).cumsum(0) * 7 % 24]
            self.embeddings = [decisions + 0.35 * torch.randn(total, width) for _ in ("student", "teacher")]
            self.logprobs = -3 * torch.rand(2 + SOURCES, total, tokens)
            self.token_counts = torch.full((total,), tokens)
            self.advantages = torch.randn(tasks * rollouts)
            self._products = torch.empty(tasks, rollouts * turns, rollouts * turns)
            self._output = torch.empty(total, tokens)

    def floor(self) -> Tensor:
        """The similarity products, which read the embeddings; one read of the log-probs; one write of the output."""
        student, teacher = (each.unflatten(0, (len(self.lengths), -1)) for each in self.embeddings)
        torch.bmm(student, teacher.mT, out=self._products)
        return self._output.fill_(self.logprobs.sum())

    def fused(self) -> Tensor:
        student, teacher = self.embeddings
        matches = opdkern.match_turns(student, teacher, self.lengths, top_k=SOURCES)
        logprobs = self.logprobs[0], self.logprobs[1], self.logprobs[2:]
        gaps = opdkern.rectify_gaps(*logprobs, self.token_counts, weights=matches.weights, alpha=matches.alpha)
        return opdkern.span_credit(
            gaps, self.token_counts, self.lengths, advantages=self.advantages, distance=matches.distance
        )

    def plain(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """On the CPU, where its loops belong."""
        student, teacher, logprobs, advantages = (
            each.to("cpu", dtype) for each in (*self.embeddings, self.logprobs, self.advantages)
        )
        _, weights, alpha, distance = reference.match_turns(student, teacher, self.lengths, top_k=SOURCES)
        gaps = reference.rectify_gaps(logprobs[0], logprobs[1], logprobs[2:], weights, alpha)
        return reference.span_credit(gaps, self.token_counts.cpu(), self.lengths, advantages, distance)


def median_seconds(call: Callable[[], Tensor], device: torch.device, repeats: int) -> float:
    call()
    return statistics.median(timed(call, device)[0] for _ in range(repeats))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.span_credit", description=__doc__)
    for name, default in PAPER_SIZES.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s, the paper's")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    device, sizes = torch.device(args.device), {name: getattr(args, name) for name in PAPER_SIZES}
    problem = Problem(**sizes, device=device)

    exact, seconds = problem.plain(torch.float64), partial(median_seconds, device=device)
    floor = seconds(problem.floor, repeats=21)
    print(", ".join(f"{name}: {value}" for name, value in (sizes | report.environment(device)).items()), end="\n\n")
    print("| contender | ms | time / floor's | error |\n| --- | ---: | ---: | ---: |")
    print(f"| floor | {floor * 1e3:,.2f} | 1.00 | |")
    for name, call, repeats in [("opdkern", problem.fused, 21), ("plain reference", problem.plain, 1)]:
        taken, error = seconds(call, repeats=repeats), (call().cpu() - exact).norm() / exact.norm()
        print(f"| {name} | {taken * 1e3:,.2f} | {taken / floor:.2f} | {error:.1e} |")


if __name__ == "__main__":
    main()
