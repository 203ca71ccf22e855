"""On-policy distillation from a frozen teacher, task reward, or both."""

from dataclasses import asdict
from statistics import fmean

from opdkern.methods.policy import PolicyLoss
from opdkern.methods.reward import GRPO, Rewarded
from opdkern.rollout import LocalTeacher, Rollout
from opdkern.train.config import Config
from opdkern.train.data import read_data
from opdkern.train.evaluation import Evaluation, held_out_kl
from opdkern.train.experiments.base import PromptExperiment
from opdkern.train.grading import Grading
from opdkern.train.held_out import answer, describe_answers
from opdkern.train.teachers import distillation
from opdkern.train.vocabulary import load_vocabulary


class OPDExperiment(PromptExperiment):
    def __init__(self, config: Config) -> None:
        rows, eval_rows = read_data(config)
        self.grading = Grading(config, rows + eval_rows)
        super().__init__(config, load_vocabulary(config), rows, eval_rows)
        self.teacher = self.pair.teacher
        if self.teacher is None:
            self.method, source, loss = self._grpo(), f"its {config.grader.kind} grades", "GRPO"
        else:
            self.method, source, loss = distillation(config, self.teacher), str(config.teacher), str(config.loss.kind)
            if weight := config.reward.weight:
                self.method, loss = Rewarded(self.method, self._grpo(), weight), f"{loss} + {weight:g} x GRPO"
        self.description = (
            f"{config.student} learns from {source}\n"
            f"{len(self.prompts)} prompts and {len(self.held_out)} held out; {loss} loss"
        )

    def sample(self, step: int, seed: int) -> list[Rollout]:
        rollouts = self.grading(super().sample(step, seed), self.pair.tokenizer)
        self._grades = [rollout.grade for rollout in rollouts]
        return rollouts

    def finish_step(self, step: int) -> dict[str, float]:
        if self.config.grader.kind is None:
            return {}
        grades = [grade for grade in self._grades if grade is not None]
        return {"ungraded": len(self._grades) - len(grades), **({"reward": fmean(grades)} if grades else {})}

    def evaluate(self, seed: int) -> Evaluation | None:
        if not self.held_out:
            return None
        config, tokenizer = self.config, self.pair.tokenizer
        rollouts = self.grading(answer(config, self.sampler, self.held_out, seed), tokenizer)
        answers = describe_answers(config, tokenizer, rollouts)
        if self.teacher is None:
            return answers
        return held_out_kl(self.pair, self.teacher, rollouts, config.micro_batch_tokens) | answers

    def close(self) -> None:
        self.grading.close()

    def _grpo(self) -> GRPO:
        config, reference = self.config, None
        if config.policy.kl_coef:
            reference = LocalTeacher(self.pair.student.frozen_copy(), config.micro_batch_tokens)
        policy_loss = PolicyLoss(config.sampling.temperature, **asdict(config.policy))
        return GRPO(policy_loss, reference, config.reward.normalize_std)


build = OPDExperiment
