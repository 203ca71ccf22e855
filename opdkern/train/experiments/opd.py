"""On-policy distillation from a frozen teacher."""

from opdkern.train.config import Config
from opdkern.train.data import read_data
from opdkern.train.evaluation import Evaluation, evaluate
from opdkern.train.experiments.base import PromptExperiment
from opdkern.train.teachers import distillation
from opdkern.train.vocabulary import load_vocabulary


class OPDExperiment(PromptExperiment):
    def __init__(self, config: Config) -> None:
        rows, eval_rows = read_data(config)
        super().__init__(config, load_vocabulary(config), rows, eval_rows)
        assert self.pair.teacher is not None
        self.teacher = self.pair.teacher
        self.method = distillation(config, self.teacher)
        self.description = (
            f"{config.student} learns from {config.teacher}\n"
            f"{len(self.prompts)} prompts and {len(self.held_out)} held out; {config.loss.kind} loss"
        )

    def evaluate(self, seed: int) -> Evaluation | None:
        if not self.held_out:
            return None
        rollouts = self.sampler.sample(self.held_out, seed)
        return evaluate(self.pair, self.teacher, rollouts, self.config.micro_batch_tokens)


build = OPDExperiment
