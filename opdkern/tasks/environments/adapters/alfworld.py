"""ALFWorld's household tasks, in text, through the `alfworld` package."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..protocol import Observation
from ..skills import builtin_notes
from .textworld import ParserGame

TOPICS = {
    "pick_and_place_simple": "place",
    "pick_two_obj_and_place": "place",
    "look_at_obj_in_light": "light",
    "pick_clean_then_place_in_recep": "clean",
    "pick_heat_then_place_in_recep": "heat",
    "pick_cool_then_place_in_recep": "cool",
}
_TERM = r"""\s*(?:[a-z]\w*(?:\.[a-z]\w*)?|'[\w ,.]*'|"[\w ,.]*")\s*"""
_FIELDS_AND_TEXT = re.compile(rf"{_TERM}(?:(?:\+|\bor\b){_TERM})*")


class ALFWorld(ParserGame):
    role = "You are a household robot. You finish a chore by typing one command at a time."
    notes = builtin_notes("alfworld")
    worked_examples = (
        "Task: put a vase on shelf.\nYou see a desk 1 and a shelf 1.\nActions: go to desk 1 | go to shelf 1\n"
        "<think>I need a vase first. It may be on the desk.</think><action>go to desk 1</action>",
        "Task: put a vase on shelf.\nOn the desk 1, you see a vase 1.\n"
        "Actions: go to shelf 1 | take vase 1 from desk 1\n"
        "<think>The vase is here, and my hands are free.</think><action>take vase 1 from desk 1</action>",
    )

    def __init__(self, data: str, eval_split: str = "valid_seen") -> None:
        root = Path(os.path.expandvars(data)).expanduser().resolve()
        self.folders = {"train": root / "train", "eval": root / eval_split}
        for folder in self.folders.values():
            if not folder.is_dir():
                raise ValueError(f"{folder} is not a folder; data must hold train and {eval_split}, as json_2.1.1 does")
        _refuse_code_in_grammars()

    def tasks(self, split: str) -> list[str]:
        from alfworld.agents.environment.alfred_tw_env import TASK_TYPES, AlfredTWEnv

        config = {
            "env": {"goal_desc_human_anns_prob": 0, "task_types": list(TASK_TYPES)},
            "dataset": {"data_path": str(self.folders[split]), "num_train_games": -1},
        }
        return sorted(AlfredTWEnv(config).game_files)

    def reset(self, task: str) -> Observation:
        import textworld
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

        # AlfredTWEnv.init_env() would pick the game itself, and each new engine loads another copy of the planner.
        if self.game is None:
            infos = textworld.EnvInfos(won=True, admissible_commands=True)
            self.game = AlfredDemangler(textworld.envs.PddlEnv(infos))
        self.game.load(task)
        opening = self.observe(self.game.reset())
        self.goal = opening.text.partition("Your task is to:")[2].strip()
        return opening

    def category(self, task: str) -> str:
        return json.loads(Path(task).with_name("traj_data.json").read_bytes())["task_type"]

    def topics(self, category: str, message: str) -> Sequence[str]:
        return [TOPICS[category]]

    def tidy(self, feedback: str) -> str:
        return super().tidy(re.sub(r"\A-= Welcome.*", "", feedback))


@lru_cache(maxsize=1)
def _refuse_code_in_grammars() -> None:
    """TextWorld passes the `{...}` of a game file's grammar to eval(). Let through only what real games use."""
    import alfworld.agents.environment.alfred_tw_env  # noqa: F401  (a missing package should fail at start-up)
    from textworld.envs.pddl.textgen import EvalSymbol

    derive = EvalSymbol.derive

    def checked(symbol: Any, context: Any = None) -> Any:
        if not _FIELDS_AND_TEXT.fullmatch(symbol.expression):
            # Not a ValueError, which the engine reads as a command that did nothing.
            raise RuntimeError(f"the game's grammar holds code: {symbol.expression!r}")
        return derive(symbol, context)

    EvalSymbol.derive = checked
