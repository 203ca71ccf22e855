from functools import partial

import pytest
from train.tiny_models import make_module, make_tokenizer, save

from benchmarks import memory
from benchmarks.hosts.__main__ import line
from benchmarks.hosts.command import measure_by_turns
from benchmarks.hosts.job import Job
from benchmarks.hosts.measure import HOSTS, Result, measure
from benchmarks.steps import CONTENDERS

TRAINERS = {
    host: partial(HOSTS[host], drop_in=True)
    for host in ("trl-distillation", "trl-grpo", "liger-jsd-hard", "liger-grpo")
} | {f"{method}-{name}": CONTENDERS[method][name] for method, name in [("opd", "plain"), ("grpo", "opdkern")]}


@pytest.mark.parametrize("train", TRAINERS.values(), ids=TRAINERS)
def test_every_step_is_timed(train, tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "1")  # Turns off TRL's telemetry.
    monkeypatch.setattr(memory, "HAS_GLIBC", False)  # Leaves this process's allocator alone.
    model = save(tmp_path, make_module(num_hidden_layers=1), make_tokenizer(chat=True))
    result = measure(train, Job(model, model, batch=2, tokens=2, precision="fp32", device="cpu", steps=4))
    if result.missing:
        pytest.skip(f"needs {result.missing}")
    assert len(result.step_seconds) == 4


def test_each_side_gets_its_better_allocator():
    own, ours = Result([9, 8, 1, 5, 7], 2**30), Result([9, 2, 1, 3, 3], 2**29)
    assert line("trl", own, ours) == "| trl | 6.00 | 2.00 | 3.00x | 8.00 | 2.00 | 1,024 | 512 |"
    assert "not installed: verl" in line("verl", Result(missing="verl"), ours)


def log_steps(job, tick, *, name, log):
    tick()
    for _ in range(job.steps):
        with log.open("a") as file:
            file.write(name)
        tick()


def test_contenders_take_their_steps_by_turns(tmp_path):
    trainers = {name: partial(log_steps, name=name, log=tmp_path / "log") for name in "ab"}
    results = measure_by_turns(trainers, Job("", "", batch=1, tokens=1, precision="fp32", device="cpu", steps=3))
    assert (tmp_path / "log").read_text() == "ababab"
    assert [len(result.step_seconds) for result in results.values()] == [3, 3]
