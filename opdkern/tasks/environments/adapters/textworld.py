"""Games made by TextWorld's `tw-make`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ..protocol import Environment, Observation
from ..skills import builtin_notes


class ParserGame(Environment):
    """A game on TextWorld's engine, to which only its admissible commands are sent.

    Its parser would also obey save, restore, script and chains of commands, under more spellings than a list could ban.
    """

    game: Any = None
    now: Observation

    def step(self, action: str) -> Observation:
        command = {command.lower(): command for command in self.now.actions}.get(" ".join(action.split()))
        if command is None:
            return Observation("Nothing happens.", self.now.actions, score=self.now.score)
        return self.observe(self.game.step(command)[0])

    def observe(self, state: Any) -> Observation:
        won = state["won"]
        # Every point can be collected before the game is won.
        score = 1.0 if won else min(max(state.get("score") or 0, 0) / (state.get("max_score") or 1), 0.99)
        actions = [command for command in state["admissible_commands"] if command != "help"]
        self.now = Observation(self.tidy(state["feedback"]), actions, done=won or state["lost"], score=score)
        return self.now

    def tidy(self, feedback: str) -> str:
        return re.sub(r"\n\s*\n", "\n", feedback).strip()


class TextWorld(ParserGame):
    notes = builtin_notes("textworld")
    worked_examples = (
        "Task: Take the pear.\nYou see a closed crate.\nActions: go east | open crate\n"
        "<think>The pear may be in the crate.</think><action>open crate</action>",
        "Task: Take the pear.\nThe crate holds a pear.\nActions: close crate | take pear from crate\n"
        "<think>The pear is here.</think><action>take pear from crate</action>",
    )

    def __init__(self, train: str, eval: str | None = None) -> None:
        import textworld

        self.infos = textworld.EnvInfos(admissible_commands=True, objective=True, max_score=True, won=True, lost=True)
        self.games = {"train": _find_games(train), "eval": _find_games(eval) if eval else []}

    def tasks(self, split: str) -> list[str]:
        return self.games[split]

    def reset(self, task: str) -> Observation:
        import textworld

        if self.game is not None:
            self.game.close()
        self.game = textworld.start(task, self.infos)
        self.game.seed(1)  # unseeded, the interpreter draws from the clock
        state = self.game.reset()
        self.goal = state["objective"]
        return self.observe(state)

    def category(self, task: str) -> str:
        return Path(task).parent.name

    def tidy(self, feedback: str) -> str:
        without_banner = re.sub(r"\A(?:[ \\|/_$>]*\n)+", "", feedback)
        return super().tidy(re.sub(r"\n>[^\n]*\s*\Z", "", without_banner))  # the prompt and the status line


def _find_games(folder: str) -> list[str]:
    games = sorted(Path(folder).expanduser().resolve().rglob("*.z8"))
    if not games:
        raise ValueError(f"{folder} holds no .z8 games")
    for game in games:
        if not game.with_suffix(".json").is_file():
            raise ValueError(f"{game} lacks the .json file that tw-make writes beside it")
    return [str(game) for game in games]
