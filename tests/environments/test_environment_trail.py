from collections import Counter

import pytest
from environment_fixtures import play

from opdkern.tasks.environments import EnvironmentPool, make_environment
from opdkern.tasks.environments.trail import VERB_FOR


@pytest.fixture(scope="module")
def pool():
    with EnvironmentPool("trail", workers=2) as pool:
        yield pool


def demonstrations(pool, error_rate, seed=0):
    episodes = pool.reset(pool.tasks("train")[:256])
    while running := [episode for episode in episodes if not episode.done]:
        pool.step(running, pool.demonstrate(running, error_rate, seed))
    return episodes


def test_tasks_are_seeded_and_held_out(pool):
    train, held_out = pool.tasks("train"), pool.tasks("eval")
    assert (len(train), len(held_out), len({*train, *held_out})) == (512, 64, 576)
    assert train == make_environment("trail").tasks("train") != make_environment("trail", {"seed": 1}).tasks("train")


def test_the_script_wins_in_three_to_eight_turns(pool):
    assert all(episode.success and episode.reward == 1 for episode in demonstrations(pool, 0))
    assert {len(episode.turns) for episode in demonstrations(pool, 0.3) if episode.success} == set(range(3, 9))
    assert pool.max_turns == 8


def test_a_random_script_shows_the_format_but_not_the_solution(pool):
    turns = [turn for episode in demonstrations(pool, 1) for turn in episode.turns]
    assert all(turn.valid for turn in turns)
    pairs = Counter((VERB_FOR[turn.message.split("You see a ")[1].split(".")[0]], turn.action) for turn in turns)
    assert len(pairs) == 9
    assert max(pairs.values()) < 0.15 * len(turns)
    assert turns == [turn for episode in demonstrations(pool, 1) for turn in episode.turns]
    assert turns != [turn for episode in demonstrations(pool, 1, seed=1) for turn in episode.turns]


def test_the_third_mistake_loses(pool):
    [episode] = pool.reset(["lake-wall"])
    play(pool, episode, "open", "swim", "swim")
    assert "That failed. You see a wall." in episode.message
    assert "so climb" in episode.skills
    play(pool, episode, "dance")
    assert (episode.done, episode.success, episode.score, episode.reward) == (True, False, 0.5, 0)
