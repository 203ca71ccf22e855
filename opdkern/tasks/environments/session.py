"""One episode of one environment, in this process: history, turn limit and outcome."""

from __future__ import annotations

from typing import Any

from .protocol import Environment, Observation
from .skills import skill_text


class Session:
    def __init__(self, environment: Environment, task: str) -> None:
        self.environment = environment
        self.past: list[tuple[str, str]] = []
        self.now = _checked(environment.reset(task), "reset")
        if self.now.done:
            raise ValueError(f"task {task!r} was over before its first turn")
        self.category = str(environment.category(task))

    def step(self, response: str) -> tuple[str, bool]:
        """Play a response, well formed or not. Returns its action and format flag."""
        action, valid = self.environment.parse(response)
        self.past.append((self.now.text, action))
        self.now = _checked(self.environment.step(action), "step")
        return action, bool(valid)

    def state(self) -> dict[str, Any]:
        """The fields of an `Episode`: its next prompt, or its outcome."""
        if self.now.done or len(self.past) >= self.environment.max_turns:
            score = float(self.now.score)
            reward = float(self.environment.reward(score))
            return {"message": "", "skills": "", "done": True, "score": score, "reward": reward}
        # Tokenizers reject the lone surrogates that scraped text can hold.
        message = self.environment.message(self.past, self.now).encode(errors="replace").decode()
        skills = skill_text(self.environment.notes, self.environment.topics(self.category, message))
        return {"message": message, "skills": skills, "category": self.category}


def _checked(result: object, method: str) -> Observation:
    if not isinstance(result, Observation):
        raise TypeError(f"{method}() must return an Observation, got {type(result).__name__}")
    return result
