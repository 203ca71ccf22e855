"""Against the real packages, where they are installed."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from environment_fixtures import act, play, write_alfworld_game

from opdkern.tasks.environments import EnvironmentPool


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed")


@needs("textworld")
def test_textworld_is_won_and_obeys_no_meta_command(tmp_path, monkeypatch):
    game = tmp_path / "easy/game.z8"
    make = [Path(sys.executable).with_name("tw-make"), "custom", "--world-size", "2", "--nb-objects", "4"]
    subprocess.run([*make, "--quest-length", "2", "--seed", "1", "--output", game], check=True, capture_output=True)
    walkthrough = json.loads(game.with_suffix(".json").read_text())["metadata"]["walkthrough"]
    monkeypatch.chdir(tmp_path)
    files = set(tmp_path.rglob("*"))
    with EnvironmentPool("textworld", {"train": tmp_path}, workers=1) as pool:
        winner, vandal = pool.reset(pool.tasks("train") * 2)
        assert "$$" not in winner.message
        for command in ("save", "restore", "script", "look. save", "look\nsave", " then ".join(walkthrough)):
            play(pool, vandal, command)
            assert f"step {len(vandal.turns) + 1}: Nothing happens." in vandal.message
        play(pool, winner, *walkthrough)
    assert (winner.success, winner.reward, winner.category) == (True, 10, "easy")
    assert set(tmp_path.rglob("*")) == files


@needs("alfworld")
def test_alfworld_is_won_and_runs_no_code_from_a_game(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    write_alfworld_game(tmp_path / "train/egg")
    write_alfworld_game(tmp_path / "valid_seen/potato", "Potato")
    with EnvironmentPool("alfworld", {"data": tmp_path}, workers=1) as pool:
        [egg], [potato] = pool.tasks("train"), pool.tasks("eval")
        winner, sibling = pool.reset([egg, egg])
        assert winner.message.count("put a hot egg in diningtable") == 1
        play(pool, winner, "go to countertop 1", "take egg 1 from countertop 1", "go to microwave 1")
        play(pool, sibling, "go to countertop 1")
        assert "take egg 1 from countertop 1" in sibling.message
        assert "Task: put a hot egg in diningtable" in winner.message
        assert "heat ... with microwave" in winner.skills
        play(pool, winner, "heat egg 1 with microwave 1", "go to diningtable 1", "move egg 1 to diningtable 1")
        assert (winner.success, winner.reward, winner.category) == (True, 10, "pick_heat_then_place_in_recep")

        Path(egg).write_text(Path(egg).read_text().replace("a hot egg", "{print(1)}"))
        reused, refused = pool.reset([potato, egg])
        play(pool, reused, "go to countertop 1")
        assert "take potato 1 from countertop 1" in reused.message
        assert "grammar holds code" in refused.failure.cause


@pytest.mark.skipif("OPDKERN_WEBSHOP" not in os.environ, reason="OPDKERN_WEBSHOP does not name a WebShop checkout")
def test_webshop_is_won_and_siblings_keep_their_own_baskets():
    options = {"checkout": os.environ["OPDKERN_WEBSHOP"], "eval_goals": 8}
    with EnvironmentPool("webshop", options, workers=2, python=os.environ.get("OPDKERN_WEBSHOP_PYTHON")) as pool:
        episodes = pool.reset([task for task in pool.tasks("eval") for _ in range(3)])
        assert not any(episode.failure for episode in episodes)
        for careful, hasty in zip(episodes[::3], episodes[2::3], strict=True):  # these two share a worker
            goal = re.search("Task: (.*)", careful.message)[1]
            play(pool, hasty, "search[<a> x]", "click[back to search]")
            pool.step([careful, hasty], [act(f"search[{goal}]")] * 2)
            pool.step([careful, hasty], [act(re.search(r"click\[b\w{9}\]", careful.message)[0])] * 2)
            play(pool, careful, *(f"click[{value}]" for value in re.findall(r": ([^,]+)", goal)))
            pool.step([careful, hasty], [act("click[buy now]")] * 2)
        assert pool.actions_agree([("search[a]", "search[b]"), ("click[a]", "click[b]")]) == [True, False]
    outcomes = [(a.reward, b.reward, 0 < b.score < 1) for a, b in zip(episodes[::3], episodes[2::3], strict=True)]
    assert (10, 0, True) in outcomes
