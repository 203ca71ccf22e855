"""AlignOPSD and its baselines in an environment."""

import logging
import math
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from itertools import chain, islice
from statistics import fmean
from typing import Any

import torch
from tqdm.auto import trange

from opdkern.methods.align.diagnostics import diagnose
from opdkern.methods.align.matching import Matcher
from opdkern.methods.align.method import AlignOPSD
from opdkern.methods.align.play import Played, Player
from opdkern.methods.align.supervision import Imitation, SelfDistillation
from opdkern.methods.align.turns import PlayedTurn, TurnPrompts
from opdkern.methods.policy import PolicyLoss
from opdkern.rollout import Rollout, StudentSampler, ranks
from opdkern.rollout.embedding import SentenceEncoder
from opdkern.rollout.scorer import SharedPrefixScorer
from opdkern.tasks.environments import EnvironmentPool, Episode, check_failures
from opdkern.tasks.prompts import shuffled_batches
from opdkern.train.align_config import ENCODER
from opdkern.train.config import Config
from opdkern.train.evaluation import Evaluation
from opdkern.train.experiments import align_checks as checks
from opdkern.train.experiments import align_records as records
from opdkern.train.experiments.base import Experiment
from opdkern.train.folder import RunFolder
from opdkern.train.update import Optimizer, accumulate
from opdkern.train.vocabulary import load_vocabulary

logger = logging.getLogger(__name__)


class AlignExperiment(Experiment):
    method: AlignOPSD

    def __init__(self, config: Config, pool: EnvironmentPool) -> None:
        vocabulary = load_vocabulary(config)
        limit = checks.prompt_limit(config, vocabulary)
        self.player = Player(pool, TurnPrompts(vocabulary.encoder, limit, config.agent.overlong == "cut"))
        self.tasks, self.held_out = checks.split_tasks(config, pool)
        checks.check_first_turn(config, self.player, self.tasks[0])
        encoder = SentenceEncoder(config.matching.encoder or ENCODER) if checks.uses_matching(config) else None

        super().__init__(config, vocabulary)
        self.method = self._method(encoder)
        self._batches = shuffled_batches(self.tasks, config.batch_size, config.seed)
        self._step = 0
        self._take_reference()
        self.description = (
            f"{config.student} plays {config.environment.name}\n"
            f"{len(self.tasks)} tasks and {len(self.held_out)} held out; {config.credit.allocation} credit"
        )

    def start(self, folder: RunFolder, steps_done: int = 0) -> None:
        super().start(folder)
        self._batches, self._step = islice(self._batches, steps_done, None), steps_done
        if self.config.imitation.updates and not steps_done:
            self._imitate()
            self._take_reference()  # or the KL term would undo the warm-up

    def training_data(self) -> Iterable[object]:
        return self.tasks

    def sample(self, step: int, seed: int) -> list[Rollout]:
        config, self._step = self.config, step
        tasks = [task for task in next(self._batches) for _ in range(config.samples_per_prompt)]
        played = self._play(tasks, self._sampler(), seed)
        self.episodes = list(played)
        turns = self.player.turns(played, config.samples_per_prompt)
        self._report_failures(self.episodes, "train", anything_left=bool(turns))
        self._metrics = records.episode_metrics(self.episodes) | self._cut_prompts(turns)
        if self.method.matcher:
            started = time.perf_counter()
            turns = self.player.consult(turns, self._sampler(max_tokens=checks.teacher_tokens(config)), seed)
            self._metrics["time/teacher"] = time.perf_counter() - started
        return self._in_mini_batches(turns, seed)

    def finish_step(self, step: int) -> dict[str, float]:
        credit = self.method.credit
        if (tasks := self.config.agent.logged_tasks) != 0:
            self.folder.log("trajectories", step, records.trajectory_rows(self.episodes, credit, tasks))
        return self._metrics | diagnose(credit) | {f"time/{stage}": s for stage, s in credit.seconds.items()}

    def evaluate(self, seed: int) -> Evaluation | None:
        if not self.held_out:
            return None
        played = self._play(self.held_out, self._sampler(temperature=self.config.agent.eval_temperature), seed)
        self._report_failures(list(played), "eval")
        return records.evaluation_of(played)

    def close(self) -> None:
        self.player.pool.close()

    def _method(self, encoder: SentenceEncoder | None) -> AlignOPSD:
        config, student, matcher = self.config, self.pair.student, None
        if encoder:
            encoder.load(student.device, student.dtype)
            names = ("gamma", "top_k", "tau_match", "tau_profile", "alpha_max")
            options = {name: getattr(config.matching, name) for name in names}
            matcher = Matcher(encoder, self.player.pool.actions_agree, config.matching.action_threshold, options)
        return AlignOPSD(
            scorer=SharedPrefixScorer(student, config.micro_batch_tokens),
            device=student.device,
            policy=PolicyLoss(config.sampling.temperature, **asdict(config.policy)),
            advantage_options=asdict(config.advantage),
            credit_options=None if config.credit.allocation == "uniform" else asdict(config.credit),
            matcher=matcher,
            aggregation=config.matching.aggregation,
            distillation=SelfDistillation(**asdict(config.distill)) if config.distill.kind else None,
        )

    def _take_reference(self) -> None:
        if self.config.policy.kl_coef:
            reference = self.pair.student.frozen_copy()
            self.method.reference = SharedPrefixScorer(reference, self.config.micro_batch_tokens)
            self.snapshot = reference if self.config.imitation.updates else None

    def _play(self, tasks: Sequence[str], sampler: StudentSampler, seed: int) -> Played:
        """Each rank plays some of the episodes, in environments of its own."""
        self.engine.wake()
        alone = replace(sampler, alone=True)
        return dict(ranks.spread(lambda share: [*self.player.play(share, alone, seed).items()], tasks))

    def _sampler(self, **changes: Any) -> StudentSampler:
        sampling = self.config.sampling
        return replace(StudentSampler(self.engine, sampling.max_tokens, sampling.temperature), **changes)

    @torch.enable_grad()
    def _imitate(self) -> None:
        config, student, size = self.config, self.pair.student, self.config.imitation.turns
        steps, tasks = config.imitation.updates, chain.from_iterable(shuffled_batches(self.tasks, 1, config.seed))
        options = steps * size, config.imitation.error_rate, self.pair.stop_ids[:1], config.seed
        rollouts = ranks.on_first(lambda: self.player.demonstrations(tasks, *options))
        settings = replace(config.optimizer, lr=config.imitation.rate, schedule="linear", warmup_steps=0)
        optimizer = Optimizer(student.module, settings, steps)
        for step in trange(1, steps + 1, desc="imitation", unit="step", leave=False, disable=ranks.index() > 0):
            batch = rollouts[(step - 1) * size : step * size]
            metrics = accumulate(student, Imitation(), batch, config.micro_batch_tokens)
            self.folder.log("imitation", 0, [{"update": step} | metrics | optimizer.step(step)])

    def _in_mini_batches(self, turns: Sequence[PlayedTurn], seed: int) -> list[Rollout]:
        """Shuffled into mini-batches of even size, within which like prompts are neighbours and can share a prefix."""
        updates = math.ceil(len(turns) / (self.config.agent.turns_per_update or len(turns)))
        size = self.mini_batch_size = math.ceil(len(turns) / updates)
        self.method.several_updates = updates > 1
        shuffled = random.Random(seed).sample(turns, len(turns))
        batches = (shuffled[start : start + size] for start in range(0, len(turns), size))
        return [turn for batch in batches for turn in sorted(batch, key=lambda t: (t.prompt.ids, t.response))]

    def _cut_prompts(self, turns: Sequence[PlayedTurn]) -> dict[str, float]:
        limit = self.player.prompts.max_tokens
        shares = {"full_prompts": fmean(len(turn.prompt.ids) == limit for turn in turns)}
        if checks.uses_hints(self.config):
            shares["full_teacher_prompts"] = fmean(len(turn.teacher_prompt or ()) == limit for turn in turns)
        return shares

    def _report_failures(self, episodes: Sequence[Episode], split: str, anything_left: bool = True) -> None:
        if rows := records.failure_rows(episodes, split):
            self.folder.log("failures", self._step, rows)
            logger.warning(
                "%d of %d %s episodes failed, one with: %s", len(rows), len(episodes), split, rows[0]["cause"]
            )
        check_failures(episodes, limit=0.5 if anything_left else 0)


def build(config: Config) -> AlignExperiment:
    checks.check_settings(config)
    pool = EnvironmentPool(**asdict(config.environment))
    try:
        return AlignExperiment(config, pool)
    except BaseException:
        pool.close()
        raise
