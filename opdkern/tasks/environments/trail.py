"""A tiny game for tiny models: pass each obstacle on a trail with the verb that suits it."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

from .protocol import Environment, Observation
from .registry import check_range
from .skills import builtin_notes

OBSTACLES = {
    "swim": ("river", "lake", "pond"),
    "climb": ("wall", "cliff", "fence"),
    "open": ("door", "gate", "hatch"),
    "wake": ("guard", "watchman", "sentry"),
}
VERB_FOR = {obstacle: verb for verb, obstacles in OBSTACLES.items() for obstacle in obstacles}


def _sight(obstacle: str) -> str:
    return f"You see a {obstacle}."


def _response(obstacle: str, verb: str) -> str:
    return f"<think>I must pass the {obstacle}.</think><action>{verb}</action>"


class Trail(Environment):
    role = "Pass the obstacle."
    request = "Reply with <think> and <action>."
    history = 0
    success_reward = 1.0
    notes = builtin_notes("trail")
    # Obstacles that no trail holds, so that examples give no answer away.
    worked_examples = tuple(
        f"{_sight(obstacle)}\n{_response(obstacle, verb)}" for obstacle, verb in (("bay", "swim"), ("tree", "climb"))
    )

    def __init__(
        self,
        verbs: int = 3,
        min_length: int = 3,
        max_length: int = 6,
        mistakes: int = 2,
        train_tasks: int = 512,
        eval_tasks: int = 64,
        seed: int = 0,
    ) -> None:
        check_range("verbs", verbs, 2, len(OBSTACLES))
        check_range("min_length", min_length, 1, max_length)
        check_range("mistakes", mistakes, 0)
        self.verbs = list(OBSTACLES)[:verbs]
        self.obstacles = [obstacle for verb in self.verbs for obstacle in OBSTACLES[verb]]
        self.lengths = range(min_length, max_length + 1)
        trails = sum(len(self.obstacles) ** length for length in self.lengths)
        check_range("eval_tasks", eval_tasks, 1, trails - 1)
        check_range("train_tasks", train_tasks, 1, trails - eval_tasks)
        self.mistakes, self.train_tasks, self.eval_tasks, self.seed = mistakes, train_tasks, eval_tasks, seed
        self.max_turns = max_length + mistakes

    def tasks(self, split: str) -> list[str]:
        rng = Random(self.seed)
        trails: dict[str, None] = {}
        while len(trails) < self.eval_tasks + self.train_tasks:
            trails["-".join(rng.choices(self.obstacles, k=rng.choice(self.lengths)))] = None
        return list(trails)[: self.eval_tasks] if split == "eval" else list(trails)[self.eval_tasks :]

    def reset(self, task: str) -> Observation:
        self.ahead = task.split("-")
        self.length, self.mistakes_left = len(self.ahead), self.mistakes
        return Observation(_sight(self.ahead[0]), self.verbs)

    def step(self, action: str) -> Observation:
        passed = action == VERB_FOR[self.ahead[0]]
        if passed:
            self.ahead.pop(0)
        else:
            self.mistakes_left -= 1
        score = 1 - len(self.ahead) / self.length
        if not self.ahead or self.mistakes_left < 0:
            return Observation("The trail ends.", done=True, score=score)
        return Observation(("" if passed else "That failed. ") + _sight(self.ahead[0]), self.verbs, score=score)

    def category(self, task: str) -> str:
        return f"length_{task.count('-') + 1}"

    def topics(self, category: str, message: str) -> Sequence[str]:
        return [VERB_FOR[self.ahead[0]]]

    def demonstrate(self, error_rate: float, rng: Random) -> str:
        obstacle = self.ahead[0]
        return _response(obstacle, rng.choice(self.verbs) if rng.random() < error_rate else VERB_FOR[obstacle])
