import os
import re
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest
from environment_fixtures import ECHO, act, play

from opdkern.tasks import environments
from opdkern.tasks.environments import EnvironmentPool, WorkerError, check_failures


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture(scope="module")
def pool():
    with EnvironmentPool(ECHO, workers=2) as pool:
        yield pool


@pytest.mark.parametrize(
    ("action", "kind", "cause"),
    [
        ("raise", "raised", "KeyError: 'no such room'\nTraceback"),
        ("hang", "timeout", "step took more than 2 s"),
        ("die", "died", "signal 9.*during step\nlast words"),
        ("exit", "died", "exit status 3"),
    ],
)
def test_a_failure_costs_only_its_episode(action, kind, cause):
    with EnvironmentPool(ECHO, workers=1, timeout=2 if action == "hang" else 60) as pool:
        before, culprit, after = episodes = pool.reset(["a"] * 3)
        pool.step(episodes, [act(1), act(2), act(3)])
        pool.step(episodes, [act(4), act(action), act(5)])
        assert (culprit.done, culprit.success, culprit.failure.kind) == (True, False, kind)
        assert re.search(cause, str(culprit.failure))
        pool.step([before, after], [act(6), act("win")])
        assert "said 1,4,6" in before.message
        assert "said 3,5" in after.turns[-1].message
        assert (after.success, after.reward) == (True, 10)
        check_failures(episodes)
        assert not any(episode.failure for episode in pool.reset(["b"] * 3))


def test_most_episodes_failing_stops_with_the_commonest_cause(pool):
    episodes = pool.reset(["a", "string", "string", "a"])
    play(pool, episodes[0], "raise")
    with pytest.raises(RuntimeError, match=r"3 of 4 episodes failed, 2 of them with: TypeError: reset\(\) must return"):
        check_failures(episodes)


def test_irreproducible_episodes_are_reported(pool):
    first, sibling, culprit = pool.reset(["random", "random", "a"])
    assert (first.failure, sibling.failure.kind) == (None, "diverged")
    play(pool, culprit, "die")
    play(pool, first, "x")
    assert first.failure.kind == "diverged"


def test_a_worker_that_cannot_restart_fails_its_episodes_and_is_tried_again(tmp_path):
    with EnvironmentPool(ECHO, {"refuse_if": tmp_path / "down"}, workers=1) as pool:
        episodes = pool.reset(["a"] * 3)
        (tmp_path / "down").touch()
        pool.step(episodes, [act("die"), act("x"), act("x")])
        assert [episode.failure.cause for episode in episodes[1:]] == ["OSError: the licence server is down"] * 2
        (tmp_path / "down").unlink()
        assert pool.reset(["a"])[0].failure is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_worker_killed_between_turns_costs_no_episode(pool):
    witness, _, episode = pool.reset(["pid", "a", "a"])
    pid = int(witness.message.splitlines()[1])
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: not running(pid))
    play(pool, episode, "win")
    assert episode.success


def test_prints_and_stdin_do_not_touch_the_channel(pool, capfd):
    [episode] = pool.reset(["a"])
    play(pool, episode, "print", "win")
    assert episode.success
    assert capfd.readouterr() == ("", "")


def test_workers_are_bounded_and_free_of_torch(pool):
    episodes = pool.reset(["pid"] * 1024)
    assert sum(episode.failure is None for episode in episodes) == 512  # those in the first one's process
    assert "\nFalse\n" in pool.reset(["torch"])[0].message


def test_misuse_is_refused(pool):
    [stale] = pool.reset(["a"])
    finished, live = pool.reset(["a", "a"])
    play(pool, finished, "win")
    for episodes in ([stale], [finished], [live, live]):
        with pytest.raises(ValueError, match="only unfinished episodes"):
            pool.step(episodes, ["x"] * len(episodes))
    with pytest.raises(WorkerError, match="no eval tasks"):
        pool.tasks("eval")
    with pytest.raises(WorkerError, match="no scripted player"):
        pool.demonstrate([live])
    with pytest.raises(ValueError, match="no option 'colour'"):
        EnvironmentPool(ECHO, {"colour": 1})
    with pytest.raises(ValueError, match="no-such-python"):
        EnvironmentPool(ECHO, python="no-such-python")
    assert pool.actions_agree([("a", "b")]) == [True]


def test_workers_run_under_an_interpreter_without_opdkern(tmp_path):
    venv.create(tmp_path, symlinks=True)
    with EnvironmentPool("trail", python=str(tmp_path / "bin/python")) as pool:
        [episode] = pool.reset(["lake"])
        play(pool, episode, "swim")
    assert episode.success


TRAINER = """
import signal, sys
from environments import EnvironmentPool
signal.signal(signal.SIGINT, signal.default_int_handler)
pool = EnvironmentPool("environment_fixtures:Echo", {"opening": sys.argv[1]}, timeout=600)
episodes = pool.reset(["a"])
pool.step(episodes, ["<action>spawn</action>"])
print(episodes[0].message, flush=True)
if sys.argv[2] == "spin":
    pool.step(episodes, ["<action>spin on</action>"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_trainer(tmp_path, ending):
    spinning = tmp_path / "spinning"
    paths = [str(Path(environments.__file__).parents[1]), str(Path(__file__).parent)]  # spares importing torch
    script = f"import sys; sys.path += {paths}" + TRAINER
    command = [sys.executable, "-c", script, spinning, "spin" if ending else "return"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        if ending:
            assert eventually(spinning.exists)
            trainer.send_signal(ending)
        pids = re.search(r"pids (\d+) (\d+)", trainer.communicate(timeout=60)[0]).groups()
    assert eventually(lambda: not any(map(running, pids)))
