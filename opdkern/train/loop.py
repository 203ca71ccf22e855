"""The training loop: sample, annotate, loss, step."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import fmean

import torch
from tqdm.auto import tqdm

from opdkern.rollout import Rollout, Trace, ranks
from opdkern.train.config import Config
from opdkern.train.evaluation import Result, length_metrics
from opdkern.train.experiments import build_experiment
from opdkern.train.folder import RunFolder, check_output
from opdkern.train.hardware import choose_device, join_ranks, launched_ranks
from opdkern.train.interrupts import Interrupts
from opdkern.train.loading import check_loading
from opdkern.train.monitor import Monitor, check_monitor
from opdkern.train.progress import Progress
from opdkern.train.resume import EarlierRun
from opdkern.train.update import Optimizer, accumulate

logger = logging.getLogger(__name__)

_SHOWN = ("loss", "reward", "response_length")


class Trainer:
    """One run. Construction raises `ValueError` for bad input, with the cheap checks ahead of any model's loading."""

    def __init__(self, config: Config, *, resume: bool = False) -> None:
        self.config = config
        device = choose_device(config.device)
        if launched_ranks() > 1:
            join_ranks(device)
        earlier = ranks.on_first(lambda: EarlierRun.find(config) if resume else check_output(config))
        check_loading(config)
        check_monitor(config)
        self.interrupts = Interrupts()
        self.traces: list[Trace] = []  # the latest step's
        with ExitStack() as opened:
            self.experiment = build_experiment(config)
            opened.callback(self.experiment.engine.close)
            opened.callback(self.experiment.close)
            self.pair = self.experiment.pair
            self.optimizer = Optimizer(self.pair.student.module, config.optimizer, config.steps)
            self.progress = Progress(self.experiment, self.optimizer, earlier.checkpoint if earlier else None)
            self.folder = RunFolder(config, earlier.path if earlier else None)
            opened.callback(self.folder.close)
            if earlier:
                self.progress.restore(self.folder)
            self.monitor = Monitor(config, self.folder, self.pair.tokenizer) if ranks.index() == 0 else None
            if self.monitor:
                opened.callback(self.monitor.close)
            self._opened = opened.pop_all()

    def run(self) -> Result:
        with self._opened, self.interrupts:
            try:
                self._train()
            except BaseException:
                # A crash should not cost the training so far. But a rank that fails alone cannot save with the others.
                if ranks.size() == 1 or self.interrupts.agreed:
                    self._save()
                raise
            self._save()
        alarms = self.monitor.alarms if self.monitor else []
        return Result(self.folder.path, self.progress.evaluations, self.optimizer.skipped, alarms)

    def _train(self) -> None:
        config, progress = self.config, self.progress
        self.experiment.start(self.folder, progress.step)
        self._record(progress.step, {})
        steps, name = range(progress.step + 1, config.steps + 1), self.folder.path.name
        with tqdm(steps, name, config.steps, unit="step", initial=progress.step, disable=ranks.index() > 0) as bar:
            for step in bar:
                metrics = self.step(step)
                progress.step, progress.between_steps = step, True
                self._record(step, metrics)
                if step % config.checkpoint.every == 0:
                    self.interrupts.hold()
                    progress.save(self.folder)
                bar.set_postfix({name: value for name, value in metrics.items() if name in _SHOWN}, refresh=False)
                self.interrupts.allow()

    def step(self, step: int) -> dict[str, float]:
        experiment, started, seed = self.experiment, time.perf_counter(), self.config.step_seed(step)
        rollouts = experiment.sample(step, seed)
        experiment.engine.sleep()
        sampled, self.traces = time.perf_counter(), []
        self.interrupts.allow()
        torch.manual_seed(seed)  # with this, a step's number is all of the random state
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
        self.interrupts.hold()
        self.progress.between_steps = False
        return losses | self.optimizer.step(step)

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        config, evaluations = self.config, self.progress.evaluations
        due = step not in evaluations and (step == config.steps or step % (config.eval.every or config.steps) == 0)
        try:
            self.interrupts.allow()
            # The same random numbers each time, so that evaluations differ by the weights alone.
            if due and (evaluation := self.experiment.evaluate(config.step_seed(0))):
                self.interrupts.hold()
                evaluations[step], metrics = evaluation, metrics | evaluation.metrics
                self.folder.log("samples", step, evaluation.samples)
                if self.monitor:
                    tqdm.write(f"step {step}: " + "; ".join(map(": ".join, evaluation.headline.items())))
        finally:
            self.interrupts.hold()
            if self.monitor and metrics:
                self.monitor.record(step, metrics, self.traces)
        self.interrupts.allow()

    def _save(self) -> None:
        self.interrupts.hold()
        step, self.traces = self.progress.step, []
        if step:
            self.experiment.engine.sleep()
            self.progress.save(self.folder)
            self.folder.save_model(self.pair)
        if 0 < step < self.config.steps and self.monitor:
            advice = " Add --resume to continue." if self.progress.saved_step else ""
            logger.warning("Stopped after step %d. The weights are in %s.%s", step, self.folder.path / "model", advice)
