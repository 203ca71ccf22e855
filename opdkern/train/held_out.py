"""Answer and grade held-out prompts, in the same way during training and in `opdkern eval`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from opdkern.rollout import Rollout, Sampler, StudentSampler, ranks
from opdkern.tasks.prompts import Prompt
from opdkern.tasks.scores import Estimate, Grades, average, pass_curve
from opdkern.train.config import Config
from opdkern.train.evaluation import Evaluation, describe_texts
from opdkern.train.grading import HIGHEST_SCORE, LOWEST_SCORE

_BATCHES_AT_ONCE = 16  # enough to keep an engine full, and few enough to show progress


def answer(config: Config, sampler: Sampler, prompts: Sequence[Prompt], seed: int) -> list[Rollout]:
    """`eval.samples` responses to each prompt, side by side, from the sampler of training."""
    if config.eval.temperature is not None:
        assert isinstance(sampler, StudentSampler)
        sampler = replace(sampler, temperature=config.eval.temperature)
    asked = [prompt for prompt in prompts for _ in range(config.eval.samples)]
    size, rollouts = _BATCHES_AT_ONCE * config.sampling.batch_size * ranks.size(), []
    hidden = True if ranks.index() or len(asked) <= size else None
    with tqdm(total=len(asked), desc="evaluation", unit="response", leave=False, disable=hidden) as progress:
        for start in range(0, len(asked), size):
            rollouts += sampler.sample(asked[start : start + size], seed + start)
            progress.update(len(rollouts) - start)
    return rollouts


def by_problem(grades: Sequence[float | None], samples: int) -> Grades:
    starts = range(0, len(grades), samples)
    return [[grade for grade in grades[start : start + samples] if grade is not None] for start in starts]


def describe_answers(config: Config, tokenizer: Any, rollouts: Sequence[Rollout]) -> Evaluation:
    """Of what `answer` gave, after any grading."""
    texts, samples, graded = describe_texts(tokenizer, rollouts), config.eval.samples, config.grader.kind is not None
    for place, (row, rollout) in enumerate(zip(texts.samples, rollouts, strict=True)):
        row |= {"sample": place % samples} if samples > 1 else {}
        row |= {"grade": rollout.grade, "place": rollout.prompt.place} if graded else {}
    return describe_grades(config, [rollout.grade for rollout in rollouts]) | texts if graded else texts


def describe_grades(config: Config, grades: Sequence[float | None]) -> Evaluation:
    samples, ungraded = config.eval.samples, sum(grade is None for grade in grades)
    problems = by_problem(grades, samples)
    metrics: dict[str, float] = {"eval/ungraded": ungraded}
    if (mean := average(problems)) is None:
        return Evaluation(metrics, [], {f"avg@{samples}": "no grades"})
    metrics |= mean.metrics("eval/accuracy")
    headline = {f"avg@{samples}": mean.show()}
    for k, estimate in pass_curve(problems).items():
        metrics |= estimate.metrics(f"eval/pass@{k}")
        headline |= {f"pass@{k}": estimate.show()} if k == samples > 1 else {}
    if config.grader.kind == "judge":
        span = HIGHEST_SCORE - LOWEST_SCORE
        score = Estimate(LOWEST_SCORE + span * mean.value, mean.standard_error and span * mean.standard_error)
        metrics |= score.metrics("eval/score")
        headline["Score out of 10"] = score.show(".2f")
    return Evaluation(metrics, [], headline)
