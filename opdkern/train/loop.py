"""The training loop: sample, annotate, loss, step."""

import logging
import random
import time
from dataclasses import asdict

import torch
from tqdm.auto import tqdm

from opdkern.methods import ExactOPD, Method, SampledOPD
from opdkern.rollout import LocalTeacher, Sampler, TransformersSampler
from opdkern.tasks.prompts import Prompt, shuffled_batches
from opdkern.train.config import Config
from opdkern.train.data import prepare_data, read_data
from opdkern.train.evaluation import Evaluation, Result, evaluate, length_metrics
from opdkern.train.folder import RunFolder, check_output
from opdkern.train.hardware import choose_device, choose_dtype
from opdkern.train.pair import load_pair, load_vocabulary
from opdkern.train.update import Optimizer, accumulate

logger = logging.getLogger(__name__)


class Trainer:
    """One run. Construction raises `ValueError` for bad input, with the cheap checks ahead of any model's loading."""

    def __init__(self, config: Config) -> None:
        self.config = config
        check_output(config)
        device = choose_device(config.device)
        rows, eval_rows = read_data(config)
        vocabulary = load_vocabulary(config)
        self.prompts, self.held_out = prepare_data(config, vocabulary, rows, eval_rows)
        if (config.loss.top_k or 0) > vocabulary.size:
            raise ValueError(f"loss.top_k is {config.loss.top_k}, but the vocabulary has {vocabulary.size} tokens")

        self.pair = load_pair(config, vocabulary, device, choose_dtype(config.precision, device))
        self.sampler: Sampler = TransformersSampler(self.pair.student, self.pair.stop_ids, **asdict(config.sampling))
        self.method = self._choose_method()
        self.optimizer = Optimizer(self.pair.student.module, config.optimizer, config.steps)
        self.evaluations: dict[int, Evaluation] = {}
        self.folder = RunFolder(config)

    def run(self) -> Result:
        config = self.config
        batches = shuffled_batches(self.prompts, config.batch_size, config.seed)
        finished = 0
        try:
            with tqdm(total=config.steps, desc=self.folder.path.name, unit="step") as progress:
                self._record(0, {})
                progress.reset()  # keeps the first evaluation out of the time estimate
                for step in range(1, config.steps + 1):
                    metrics = self.step(step, next(batches))
                    finished = step
                    self._record(step, metrics)
                    progress.set_postfix(loss=metrics["loss"], length=metrics["response_length"], refresh=False)
                    progress.update()
        finally:
            # Also after Ctrl-C or a crash, which should not cost the training so far.
            if finished:
                self.folder.save_model(self.pair)
            if 0 < finished < config.steps:
                logger.warning("Stopped after step %d. The weights are in %s.", finished, self.folder.path / "model")
        return Result(self.folder.path, self.evaluations, self.optimizer.skipped)

    def step(self, step: int, prompts: list[Prompt]) -> dict[str, float]:
        config = self.config
        started = time.perf_counter()
        rollouts = self.sampler.sample(prompts, self._seed(step))
        sampled = time.perf_counter()
        with torch.no_grad():
            annotated = self.method.annotate(rollouts)
        with torch.enable_grad():
            losses = accumulate(
                self.pair.student, self.method, annotated, config.micro_batch_tokens, config.loss.reduction
            )
        update = self.optimizer.step(step)
        times = {"time/sample": sampled - started, "time/step": time.perf_counter() - started}
        return losses | update | length_metrics(rollouts) | times

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        config = self.config
        if self.held_out and (step == config.steps or step % (config.eval.every or config.steps) == 0):
            # The same random numbers each time, so that evaluations differ by the weights alone.
            rollouts = self.sampler.sample(self.held_out, self._seed(0))
            self.evaluations[step] = evaluation = evaluate(self.pair, rollouts, config.micro_batch_tokens)
            self.folder.log_samples(step, evaluation.samples)
            tqdm.write(f"step {step}: held-out KL {evaluation.metrics['eval/kl']:.3f}")
            metrics = metrics | evaluation.metrics
        if metrics:
            self.folder.log_metrics(step, metrics)

    def _seed(self, step: int) -> int:
        return random.Random(f"{self.config.seed}/{step}").getrandbits(63)

    def _choose_method(self) -> Method:
        loss = self.config.loss
        if loss.kind != "sampled":
            return ExactOPD(self.pair.teacher, kind=loss.kind, **loss.op_options())
        teacher = LocalTeacher(self.pair.teacher, self.config.micro_batch_tokens)
        return SampledOPD(teacher, sampling_temperature=self.config.sampling.temperature, **loss.op_options())
