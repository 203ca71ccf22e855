"""A training step of each benchmark's recipe, with tiny models, against the real package where it is installed."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
from tiny_models import read_jsonl

from opdkern.train import train


def alfworld(monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(Path.cwd()))
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "environments")
    from environment_fixtures import write_alfworld_game

    write_alfworld_game(Path("train/egg"))
    write_alfworld_game(Path("valid_seen/potato"), "Potato")
    return {"data": "."}, None


def search(monkeypatch):
    for name, place in (("train", "Turin"), ("test", "Cairo")):
        Path(f"{name}.jsonl").write_text(json.dumps({"question": f"Which river passes {place}?", "answer": "left"}))
    Path("corpus.jsonl").write_text(json.dumps({"contents": "Turin lies on the Po."}))
    return {"train": {"nq": "train.jsonl"}, "eval": {"nq": "test.jsonl"}, "corpus": "corpus.jsonl"}, None


def webshop(monkeypatch):
    return {"checkout": os.environ["OPDKERN_WEBSHOP"], "eval_goals": 1}, os.environ.get("OPDKERN_WEBSHOP_PYTHON")


@pytest.mark.parametrize(
    "prepare",
    [
        pytest.param(alfworld, marks=pytest.mark.skipif(not find_spec("alfworld"), reason="alfworld is not installed")),
        search,
        pytest.param(webshop, marks=pytest.mark.skipif("OPDKERN_WEBSHOP" not in os.environ, reason="no checkout")),
    ],
)
def test_the_papers_recipe_takes_a_step(prepare, small_models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options, python = prepare(monkeypatch)
    result = train(
        f"align-{prepare.__name__}",
        student=small_models[0],
        matching={"encoder": small_models[1], "teacher_tokens": 8},
        environment={"options": options | {"max_turns": 3}, "workers": 1, "python": python},
        agent={"overlong": "cut"},
        sampling={"max_tokens": 8},
        steps=1,
        batch_size=1,
        samples_per_prompt=4,
    )
    _, step = read_jsonl(result.folder / "metrics.jsonl")
    assert step["failed_episodes"] == step["eval/failed_episodes"] == step["skipped_steps"] == 0
    assert step["grad_norm"] > 0
    assert len(read_jsonl(result.folder / "trajectories.jsonl")) == 4
