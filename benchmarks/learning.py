"""Train a recipe with exact and with approximate reverse KL, on several seeds, and compare what the students learn."""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.race import positive
from opdkern.methods import ExactOPD
from opdkern.train import Trainer, load_recipe
from opdkern.train.experiments.opd import OPDExperiment
from opdkern.train.held_out import answer
from opdkern.train.update import accumulate

KINDS = ("reverse_kl", "forward_kl")


def held_out_divergences(recipe: str, seed: int, approximate: bool, samples: int) -> list[float]:
    """The trained student's exact divergences from its teacher, on its own answers to the held-out prompts."""
    with tempfile.TemporaryDirectory(prefix="opdkern-learning-") as folder:
        settings = {"seed": seed, "loss.approximate": approximate, "eval.samples": samples}
        config = load_recipe(recipe, output=str(Path(folder, "run")), **settings)
        trainer = Trainer(config)
        experiment, (student, teacher) = trainer.experiment, (trainer.pair.student, trainer.pair.teacher)
        if not isinstance(experiment, OPDExperiment) or not experiment.held_out or config.teacher_server.url:
            raise ValueError(f"{recipe} must distil from a local teacher, and hold out some prompts")
        experiment.start(trainer.folder)
        for step in range(1, config.steps + 1):
            trainer.step(step)
        rollouts = answer(config, experiment.sampler, experiment.held_out, seed=0)
    with torch.no_grad():
        meters = (ExactOPD(teacher, kind=kind) for kind in KINDS)  # type: ignore[arg-type]
        return [accumulate(student, meter, rollouts, config.micro_batch_tokens)["loss"] for meter in meters]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("--recipe", default="opd-demo", help="default: %(default)s")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument("--samples", type=positive, default=4, help="answers to each held-out prompt (default: 4)")
    args = parser.parse_args(argv)
    print("| loss | seed | reverse KL | forward KL |\n| --- | ---: | ---: | ---: |")
    for seed in args.seeds:
        for name, approximate in ("exact", False), ("approximate", True):
            reverse, forward = held_out_divergences(args.recipe, seed, approximate, args.samples)
            print(f"| {name} | {seed} | {reverse:.3f} | {forward:.3f} |", flush=True)


if __name__ == "__main__":
    main()
