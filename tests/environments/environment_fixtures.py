"""Small environments and games for the tests. Workers import this module too."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from opdkern.tasks.environments import Environment, Observation

ECHO = "environment_fixtures:Echo"


def act(action):
    return f"<think>next</think><action>{action}</action>"


def play(pool, episode, *actions):
    for action in actions:
        pool.step([episode], [act(action)])


class Echo(Environment):
    """Repeats the actions so far, or misbehaves on request."""

    def __init__(self, opening: str = "start", refuse_if: str | None = None):
        if refuse_if and Path(refuse_if).exists():
            raise OSError("the licence server is down")
        self.opening = opening

    def tasks(self, split):
        return ["a", "b"] if split == "train" else []

    def reset(self, task):
        self.said = []
        odd = {"random": os.urandom(8).hex(), "pid": str(os.getpid()), "torch": str("torch" in sys.modules)}
        return "oops" if task == "string" else Observation(odd.get(task, self.opening))

    def step(self, action):
        if action == "raise":
            raise KeyError("no such room")
        if action == "hang":
            signal.pause()
        if action == "die":
            print("last words")
            os.kill(os.getpid(), signal.SIGKILL)
        if action == "exit":
            sys.exit(3)
        if action == "print":
            os.write(1, b'{"result": 1}\n' * 20_000 + b"\xff" + sys.stdin.buffer.read())
        if action == "spawn":
            return Observation(f"pids {os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
        if action.startswith("spin "):
            Path(self.opening).touch()
            re.match("(a+)+b", "a" * 99)  # native code that keeps the interpreter's lock
        self.said.append(action)
        return Observation("said " + ",".join(self.said), done=action == "win", score=action == "win")


def write_alfworld_game(folder, food="Egg"):
    """Heat the food, which is on the counter, and put it on the table."""
    import alfworld.info

    item = f"{food}_bar_1"
    places = ["CounterTop", "Microwave", "DiningTable"]
    problem = f"""(define (problem chore) (:domain alfred)
    (:objects agent1 - agent {item} - object {food}Type - otype start - location
      {" ".join(f"{p}_bar_1 - receptacle {p}Type - rtype at{p} - location" for p in places)}
      SinkBasinType FridgeType - rtype KnifeType ButterKnifeType - otype)
    (:init (atLocation agent1 start) (objectType {item} {food}Type) (pickupable {item}) (heatable {item})
      (inReceptacle {item} CounterTop_bar_1) (objectAtLocation {item} atCounterTop)
      {" ".join(f"(receptacleType {p}_bar_1 {p}Type) (receptacleAtLocation {p}_bar_1 at{p})" for p in places)}
      (canContain DiningTableType {food}Type))
    (:goal (and (isHot {item}) (inReceptacle {item} DiningTable_bar_1))))"""
    grammar = Path(alfworld.info.ALFRED_TWL2_PATH).read_text()
    game = {
        "pddl_domain": Path(alfworld.info.ALFRED_PDDL_PATH).read_text(),
        "grammar": grammar.replace("UNKNOWN GOAL", f"put a hot {food.lower()} in diningtable"),
        "pddl_problem": problem,
        "solvable": True,
    }
    folder.mkdir(parents=True)
    (folder / "game.tw-pddl").write_text(json.dumps(game))
    (folder / "traj_data.json").write_text(json.dumps({"task_type": "pick_heat_then_place_in_recep"}))
