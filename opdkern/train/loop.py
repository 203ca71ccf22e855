"""The training loop: sample, annotate, loss, step."""

import logging
import random
import time
from collections.abc import Sequence
from statistics import fmean

import torch
from tqdm.auto import tqdm

from opdkern.rollout import Rollout, Trace
from opdkern.train.config import Config
from opdkern.train.evaluation import Evaluation, Result, length_metrics
from opdkern.train.experiments import build_experiment
from opdkern.train.folder import RunFolder, check_output
from opdkern.train.hardware import choose_device
from opdkern.train.monitor import Monitor, check_monitor
from opdkern.train.update import Optimizer, accumulate

logger = logging.getLogger(__name__)

_SHOWN = ("loss", "reward", "response_length")


class Trainer:
    """One run. Construction raises `ValueError` for bad input, with the cheap checks ahead of any model's loading."""

    def __init__(self, config: Config) -> None:
        self.config = config
        check_output(config)
        check_monitor(config)
        choose_device(config.device)
        self.experiment = build_experiment(config)
        self.pair = self.experiment.pair
        self.optimizer = Optimizer(self.pair.student.module, config.optimizer, config.steps)
        self.evaluations: dict[int, Evaluation] = {}
        self.folder = RunFolder(config)
        self.monitor = Monitor(config, self.folder, self.pair.tokenizer)
        self.traces: list[Trace] = []  # the latest step's

    def run(self) -> Result:
        config, finished = self.config, 0
        try:
            self.experiment.start(self.folder)
            with tqdm(total=config.steps, desc=self.folder.path.name, unit="step") as progress:
                self._record(0, {})
                progress.reset()  # keeps the first evaluation out of the time estimate
                for step in range(1, config.steps + 1):
                    metrics = self.step(step)
                    finished = step
                    self._record(step, metrics)
                    shown = {name: value for name, value in metrics.items() if name in _SHOWN}
                    progress.set_postfix(shown, refresh=False)
                    progress.update()
        finally:
            # Also after Ctrl-C or a crash, which should not cost the training so far.
            if finished:
                self.folder.save_model(self.pair)
            if 0 < finished < config.steps:
                logger.warning("Stopped after step %d. The weights are in %s.", finished, self.folder.path / "model")
            self.experiment.close()
            self.experiment.engine.close()
            self.monitor.close()
        return Result(self.folder.path, self.evaluations, self.optimizer.skipped, self.monitor.alarms)

    def step(self, step: int) -> dict[str, float]:
        experiment, started = self.experiment, time.perf_counter()
        rollouts = experiment.sample(step, self._seed(step))
        experiment.engine.sleep()
        self.traces = []
        sampled = time.perf_counter()
        with torch.no_grad():
            annotated = experiment.method.annotate(rollouts)
        size = experiment.mini_batch_size or len(annotated) or 1
        updates = [self._update(step, annotated[start : start + size]) for start in range(0, len(annotated), size)]
        names = dict.fromkeys(name for update in updates for name in update)
        metrics = {name: fmean(update[name] for update in updates if name in update) for name in names}
        metrics |= {"skipped_steps": self.optimizer.skipped} | length_metrics(rollouts) | experiment.finish_step(step)
        return metrics | {"time/sample": sampled - started, "time/step": time.perf_counter() - started}

    @torch.enable_grad()
    def _update(self, step: int, rollouts: Sequence[Rollout]) -> dict[str, float]:
        budget, reduction = self.config.micro_batch_tokens, self.config.loss.reduction
        losses = accumulate(self.pair.student, self.experiment.method, rollouts, budget, reduction, self.traces)
        return losses | self.optimizer.step(step)

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        config = self.config
        due = step == config.steps or step % (config.eval.every or config.steps) == 0
        # The same random numbers each time, so that evaluations differ by the weights alone.
        if due and (evaluation := self.experiment.evaluate(self._seed(0))):
            self.evaluations[step] = evaluation
            self.folder.log("samples", step, evaluation.samples)
            tqdm.write(f"step {step}: " + "; ".join(f"{name}: {value}" for name, value in evaluation.headline.items()))
            metrics = metrics | evaluation.metrics
        self.monitor.record(step, metrics, self.traces)

    def _seed(self, step: int) -> int:
        return random.Random(f"{self.config.seed}/{step}").getrandbits(63)
