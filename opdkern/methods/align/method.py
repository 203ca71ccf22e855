"""AlignOPSD and its baselines, as one method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

import opdkern
from opdkern import Head
from opdkern.methods.align.credit import Credit
from opdkern.methods.align.matching import Matcher
from opdkern.methods.align.supervision import SelfDistillation
from opdkern.methods.align.turns import PlayedTurn, trajectory_lengths
from opdkern.methods.base import Stats
from opdkern.methods.policy import PolicyLoss
from opdkern.ops.align.rectification import Aggregation
from opdkern.rollout import Batch, Rollout, Teacher


@dataclass(kw_only=True)
class AlignOPSD:
    scorer: Teacher  # the policy itself: the teacher differs from it only by the prompt
    device: torch.device
    policy: PolicyLoss
    advantage_options: Mapping[str, Any]  # of `outcome_advantages`
    credit_options: Mapping[str, Any] | None  # of `span_credit`; None weighs all turns alike, which is GRPO
    matcher: Matcher | None = None
    aggregation: Aggregation = "probability_mixture"
    distillation: SelfDistillation | None = None
    reference: Teacher | None = None
    several_updates: bool = False  # whether the weights will move while these turns are trained on
    credit: Credit = field(init=False)  # the latest step's

    def annotate(self, rollouts: Sequence[Rollout]) -> Sequence[Rollout]:
        """Takes `PlayedTurn`s in any order, and keeps that order."""
        given = cast(Sequence[PlayedTurn], rollouts)
        turns = sorted(given, key=lambda turn: turn.position)
        lengths = trajectory_lengths(turns)
        turn_counts = self._tensor([count for task in lengths for count in task])
        advantages, residual = opdkern.outcome_advantages(
            self._tensor([turn.reward for turn in turns if turn.position[2] == 0]),
            lengths,
            action_valid=self._tensor([turn.valid for turn in turns]),
            **self.advantage_options,
        )
        counts = [len(turn.response) for turn in turns]
        credit = self.credit = Credit(turns, self._tensor(counts), advantages.repeat_interleave(turn_counts), residual)

        # No score can move the weights of a trajectory that has no advantage, or nothing to share it between.
        scored = (credit.advantage != 0) & (self.credit_options is not None)
        if self.credit_options is not None and self.credit_options["allocation"] != "token":
            scored &= turn_counts.repeat_interleave(turn_counts) > 1
        if self.matcher:
            with credit.timing("match"):
                credit.matches = self.matcher(turns)
        with credit.timing("score"):
            plain = [Rollout(turn.prompt, turn.response, turn.stopped, turn.notes) for turn in turns]
            needed = (scored | self.several_updates).tolist()
            logprobs = self._score(self.scorer, [r if need else None for r, need in zip(plain, needed, strict=True)])[0]
            teacher = self._score(self.scorer, self._privileged(scored))
            notes = {"old_logprobs": logprobs} if self.several_updates else {}
            if self.distillation:
                notes["teacher_logprobs"] = teacher[0]
            if self.reference:
                notes["ref_logprobs"] = self._score(self.reference, plain)[0]

        with credit.timing("credit"):
            if self.credit_options is None:
                notes["advantages"] = (credit.advantage + residual).repeat_interleave(credit.tokens)
            else:
                notes["advantages"], credit.allocation = opdkern.span_credit(
                    self._gaps(logprobs, teacher, scored),
                    credit.tokens,
                    lengths,
                    advantages=advantages,
                    residual=residual,
                    distance=credit.matches.distance if credit.matches else None,
                    return_stats=True,
                    **self.credit_options,
                )
        parts = {name: values.cpu().split(counts) for name, values in notes.items()}
        row_of = {turn.position: row for row, turn in enumerate(turns)}
        rows = [row_of[turn.position] for turn in given]
        return [plain[row].with_notes(**{name: part[row] for name, part in parts.items()}) for row in rows]

    def loss(self, batch: Batch, hidden: Tensor, head: Head, weights: Tensor) -> tuple[Tensor, Stats]:
        loss, stats = self.policy(batch, hidden, head, weights)
        ratios = ("clip_fraction", "dual_clip_fraction", "approx_kl") if self.several_updates else ()
        logged = {
            name: stats[name]
            for name in ("entropy", "ref_kl", "sampler_gap", "importance_weights", *ratios)
            if name in stats
        }
        if self.distillation:
            corrected = weights * stats.get("importance_weights", 1)
            loss = loss + self.distillation(batch, hidden, head, corrected, self.policy.temperature)
            logged["teacher_gap"] = batch.note("teacher_logprobs") - stats["logprobs"]
        return loss, logged

    def _privileged(self, scored: Tensor) -> list[Rollout | None]:
        """Each turn's response after its own privileged prompt, then after its first source's, and so on."""
        turns, matches = self.credit.turns, self.credit.matches
        own = torch.arange(len(turns), device=self.device)
        readers = [own if self.distillation else torch.where(scored, own, -1)]
        if matches:
            readers += torch.where(scored & (matches.alpha > 0), matches.sources.T, -1).unbind()
        return [
            replace(turns[source].for_teacher(), response=turn.response) if source >= 0 else None
            for sources in readers
            for turn, source in zip(turns, sources.tolist(), strict=True)
        ]

    def _score(self, scorer: Teacher, rollouts: Sequence[Rollout | None]) -> Tensor:
        """Scores one or more passes over all turns in a single call: [passes, tokens], with zeros for None."""
        tokens, passes = self.credit.tokens, len(rollouts) // len(self.credit.turns)
        wanted = self._tensor([rollout is not None for rollout in rollouts]).repeat_interleave(tokens.repeat(passes))
        scores = torch.zeros(len(wanted), device=self.device)
        if present := [rollout for rollout in rollouts if rollout is not None]:
            scores[wanted] = torch.cat(scorer.logprobs(present, self.policy.temperature)).to(scores)
        return scores.view(passes, -1)

    def _gaps(self, logprobs: Tensor, teacher: Tensor, scored: Tensor) -> Tensor:
        credit = self.credit
        gaps = plain = teacher[0] - logprobs
        if matches := credit.matches:
            gaps = opdkern.rectify_gaps(
                logprobs,
                teacher[0],
                teacher[1:],
                credit.tokens,
                weights=matches.weights,
                alpha=matches.alpha,
                aggregation=self.aggregation,
            )
        counted = scored.repeat_interleave(credit.tokens)
        credit.scored, credit.plain_gaps, credit.gaps = scored, plain[counted], gaps[counted]
        return torch.where(counted, gaps, 0)

    def _tensor(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, device=self.device)
