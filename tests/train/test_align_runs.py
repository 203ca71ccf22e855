import re
from pathlib import Path

import pytest
import transformers
from align_fixtures import WORDS
from tiny_models import read_jsonl

from opdkern.rollout import Rollout
from opdkern.tasks.environments import EnvironmentPool, Failure
from opdkern.train import Trainer, load_recipe
from opdkern.train.experiments.align_checks import check_settings

GRPO = {"credit.allocation": "uniform"}


@pytest.fixture
def make_trainer(align_recipe, small_models):
    def make(matching=True, imitation=False, **overrides):
        extra = {"matching.encoder": small_models[1], "matching.teacher_tokens": 8} if matching else {}
        extra |= {"imitation.updates": 40, "imitation.rate": 0.02} if imitation else {}
        return Trainer(load_recipe(align_recipe, **extra | overrides))

    return make


def test_a_run_matches_turns_moves_credit_and_learns(make_trainer):
    overrides = {"steps": 8, "agent.turns_per_update": 40, "policy.kl_coef": 0.01, "agent.eval_temperature": 0}
    result = make_trainer(imitation=True, samples_per_prompt=8, **overrides).run()
    first, *steps = read_jsonl(result.folder / "metrics.jsonl")
    assert first["eval/valid_actions"] == 1
    assert steps[0]["success"] < 0.7 < steps[-1]["success"]
    assert steps[-1]["eval/success/left"] == steps[-1]["eval/success/right"] == 1
    assert steps[0]["match/with_source"] > 0.5
    assert steps[0]["ref_kl"] > 0

    rows = [row for row in read_jsonl(result.folder / "trajectories.jsonl") if row["step"] == 1]
    assert [row["episode"] for row in rows] == list(range(32))
    assert all(sum(row["spans"]) == len(row["turns"]) == int(row["task"][0]) for row in rows)
    assert max(turn["weight"] for row in rows for turn in row["turns"]) == steps[0]["credit/weight_max"] > 1
    for row in rows:
        sources = {episode for turn in row["turns"] for episode, _ in turn["sources"]}
        assert all(episode != row["episode"] and rows[episode]["task"] == row["task"] for episode in sources)


@pytest.mark.parametrize(
    ("matching", "overrides", "present", "absent"),
    [
        (False, GRPO, "entropy", "credit/weight"),
        (False, GRPO | {"distill.kind": "opsd"}, "teacher_gap", "time/teacher"),
        (False, GRPO | {"distill.kind": "sdar", "distill.gate_beta": 2}, "teacher_gap", "time/teacher"),
        (False, {"credit.allocation": "turn", "matching.alpha_max": 0}, "credit/weight", "time/teacher"),
        (True, {"matching.alpha_max": 0}, "span/length", "teacher_gap"),
        (True, {"credit.allocation": "token"}, "match/with_source", "span/length"),
        (True, {"credit.allocation": "random", "precision": "bf16"}, "span/semantic_cuts", "span/theta"),
    ],
)
def test_each_baseline_takes_a_step_with_only_the_stages_it_needs(make_trainer, matching, overrides, present, absent):
    result = make_trainer(matching, **overrides, **{"eval.prompts": 0, "policy.entropy_coef": 0.01}).run()
    (metrics,) = read_jsonl(result.folder / "metrics.jsonl")
    assert metrics["grad_norm"] > 0
    assert present in metrics
    assert absent not in metrics


def test_failed_episodes_are_logged_and_left_out(make_trainer):
    result = make_trainer(**{"environment.options": {"broken": ["5 left", "2 left"]}}).run()
    metrics = read_jsonl(result.folder / "metrics.jsonl")[1]
    assert (metrics["failed_episodes"], metrics["eval/failed_episodes"]) == (4, 1)
    failures = [row for row in read_jsonl(result.folder / "failures.jsonl") if row["split"] == "train"]
    assert [(row["task"], row["cause"]) for row in failures] == [("5 left", "KeyError: 'the floor gave way'")] * 4
    assert {row["task"] for row in read_jsonl(result.folder / "trajectories.jsonl")} == {"5 right", "6 left", "6 right"}


def test_a_run_in_which_most_episodes_fail_stops_with_the_cause(make_trainer):
    trainer = make_trainer(**{"environment.options": {"broken": ["5 left", "5 right", "6 left"]}})
    with pytest.raises(RuntimeError, match=r"12 of 16 episodes failed.*the floor gave way"):
        trainer.run()
    assert len(read_jsonl(trainer.folder.path / "failures.jsonl")) == 12


def test_rows_hold_the_sampled_ids_and_a_lone_survivor_is_dropped(make_trainer):
    class Scripted:
        def sample(self, prompts, seed):
            return [Rollout(prompt, (8, 9, 1)) for prompt in prompts]  # "leftright" would encode as one unknown word

    experiment = make_trainer(**{"environment.options": {"opening": "<end><bot>"}}).experiment
    player = experiment.player
    played = player.play(["2 left"] * 3 + ["2 right"] * 3, Scripted(), seed=0)
    experiment.close()
    for slot in (0, 1, 4):
        list(played)[slot].failure = Failure("died", "gone")
    turns = player.turns(played, siblings=3)
    assert [turn.position for turn in turns] == [(1, 3, 0), (1, 3, 1), (1, 5, 0), (1, 5, 1)]
    assert {turn.response for turn in turns} == {(8, 9, 1)}
    assert [WORDS[token] for token in turns[0].teacher_prompt if token < 4] == ["<user>", "<end>", "<bot>"]
    assert turns[0].teacher_prompt[-len(turns[0].prompt.ids) - 2 :] == (11, 11, *turns[0].prompt.ids)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"environment.name": None}, "environment.name is required"),
        ({"environment.name": "trial"}, "unknown environment 'trial'"),
        ({"environment.options": {"broke": []}}, "has no option 'broke'"),
        ({"environment.name": "guess_only:Guess", "imitation.updates": 1}, "imitation.updates needs a scripted player"),
        ({"environment.name": "guess_only:Guess", "eval.prompts": 2}, "every training task is held out"),
        ({"samples_per_prompt": 1}, "samples_per_prompt must be at least 2"),
        ({"loss.kind": "jsd"}, "loss.kind is 'jsd', but it has no effect when method is align"),
        (GRPO, "has no effect when credit.allocation is uniform"),
        ({"credit.allocation": "token", "credit.eta": 1}, "credit.eta is 1.0, but it has no effect"),
        ({"credit.allocation": "turn", "matching.alpha_max": 0}, "has no effect when no turns are matched"),
        ({"matching.alpha_max": 0, "matching.top_k": 2}, "has no effect when matching.alpha_max is 0"),
        ({"distill.coef": 1}, "has no effect when distill.kind is null"),
        ({"policy.clip": 0.1}, "has no effect when agent.turns_per_update is null"),
        ({"credit.max_span": 2}, "credit.max_span must be at least 2 * credit.min_span - 1 = 3"),
        ({"credit.eta": 2}, "credit.eta must be at most 1"),
        ({"matching.gamma": 1}, "matching.gamma must be below 1"),
        ({"matching.teacher_tokens": 128}, "matching.teacher_tokens is 128, which leaves no room for a prompt"),
        ({"matching.encoder": "."}, "encoder '.' cannot be loaded"),
        ({"prompts.max_tokens": 4}, "the prompt has 5 tokens and the limit is 4"),
    ],
)
def test_a_mistake_is_named_before_weights_load_and_leaves_no_worker(make_trainer, monkeypatch, overrides, message):
    Path("guess_only.py").write_text(
        "from opdkern.tasks.environments import Environment, Observation\n"
        "class Guess(Environment):\n"
        "    tasks = lambda self, split: ['a']\n"
        "    reset = step = lambda self, text: Observation('see')\n"
    )
    for loader in (transformers.AutoModelForCausalLM, transformers.AutoModel):
        monkeypatch.setattr(loader, "from_pretrained", lambda *_, **__: pytest.fail("a model was loaded"))
    events = []
    for name in ("__init__", "close"):
        method = getattr(EnvironmentPool, name)
        monkeypatch.setattr(EnvironmentPool, name, lambda *a, f=method, n=name, **k: events.append(n) or f(*a, **k))
    with pytest.raises(ValueError, match=re.escape(message)):
        make_trainer(**{"eval.prompts": 0} | overrides)
    assert events in ([], ["__init__", "close"])


@pytest.mark.parametrize("name", ["align-demo", "align-alfworld", "align-webshop", "align-search"])
def test_a_shipped_recipe_loads_with_the_sound_forms(name):
    config = load_recipe(name)
    check_settings(config)
    assert (config.credit.allocation, config.advantage.invalid_residual, config.distill.kind) == (
        "span",
        "bounded",
        None,
    )
