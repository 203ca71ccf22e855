"""Play episodes with a model, and turn them into training rows."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

from opdkern.methods.align.turns import PlayedTurn, TurnPrompts
from opdkern.rollout import Rollout, Sampler
from opdkern.tasks.environments import EnvironmentPool, Episode, check_failures

Played = dict[Episode, list[Rollout]]


@dataclass(frozen=True)
class Player:
    pool: EnvironmentPool
    prompts: TurnPrompts

    def play(self, tasks: Sequence[str], sampler: Sampler, seed: int) -> Played:
        """An episode for each task, in order, with a rollout for each of its turns."""
        seeds = random.Random(seed)
        played: Played = {episode: [] for episode in self.pool.reset(tasks)}
        while running := [episode for episode in played if not episode.done]:
            rollouts = sampler.sample([self.prompts.student(episode) for episode in running], seeds.getrandbits(63))
            self.pool.step(running, [rollout.text(self.prompts.encoder.tokenizer) for rollout in rollouts])
            for episode, rollout in zip(running, rollouts, strict=True):
                played[episode].append(rollout)
        return played

    def turns(self, played: Played, siblings: int) -> list[PlayedTurn]:
        """The turns to train on. A failed episode is left out, and so is one that has no sibling left."""
        hints, episodes = cache(self.prompts.hints), list(played)
        turns: list[PlayedTurn] = []
        for task, start in enumerate(range(0, len(episodes), siblings)):
            survivors = [slot for slot in range(start, start + siblings) if not episodes[slot].failure]
            for slot in survivors if len(survivors) > 1 else []:
                episode = episodes[slot]
                turns += [
                    PlayedTurn(
                        rollout.prompt,
                        rollout.response,
                        rollout.stopped,
                        rollout.notes,
                        teacher_prompt=self.prompts.teacher(rollout.prompt, hints(turn.skills)),
                        position=(task, slot, index),
                        reward=episode.reward,
                        valid=turn.valid,
                        student_text=turn.response,
                    )
                    for index, (turn, rollout) in enumerate(zip(episode.turns, played[episode], strict=True))
                ]
        return turns

    def consult(self, turns: Sequence[PlayedTurn], sampler: Sampler, seed: int) -> list[PlayedTurn]:
        """The turns with a teacher's response each, which is neither played nor trained on."""
        replies = sampler.sample([turn.for_teacher().prompt for turn in turns], seed)
        tokenizer = self.prompts.encoder.tokenizer
        return [replace(turn, teacher_text=reply.text(tokenizer)) for turn, reply in zip(turns, replies, strict=True)]

    def demonstrations(
        self, tasks: Iterator[str], count: int, error_rate: float, stop: Sequence[int], seed: int
    ) -> list[Rollout]:
        """`count` turns of the environment's scripted player, shuffled, each ending in the `stop` ids."""
        generator = random.Random(seed)
        rollouts: list[Rollout] = []
        while len(rollouts) < count:
            episodes, draw = self.pool.reset(list(islice(tasks, 16))), generator.getrandbits(63)
            while running := [episode for episode in episodes if not episode.done]:
                responses = self.pool.demonstrate(running, error_rate, draw)
                for episode, response in zip(running, responses, strict=True):
                    rollouts.append(
                        Rollout(self.prompts.student(episode), (*self.prompts.encoder.text(response), *stop))
                    )
                self.pool.step(running, responses)
            check_failures(episodes)
        return generator.sample(rollouts, count)
