import errno
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch
from coach_fixtures import ScriptedCoach
from safetensors.torch import load_file
from tiny_models import read_jsonl

from opdkern.cli import main
from opdkern.train import Trainer, checkpoints, load_recipe, train
from opdkern.train.experiments import coach_clients


def assert_same_run(first, second):
    ours, theirs = (load_file(Path(run, "model/model.safetensors")) for run in (first, second))
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    for log in Path(first).glob("*.jsonl"):
        rows = (read_jsonl(Path(run, log.name)) for run in (first, second))
        one, other = (
            [{k: v for k, v in row.items() if not k.startswith(("time/", "coach/"))} for row in r] for r in rows
        )
        assert one == other, log.name


def saved_steps(run):
    return sorted(path.name for path in Path(run, "checkpoints").iterdir())


def signal_during(trainer, owner, name, call, kind=signal.SIGTERM):
    """Sends the signal just before this call of `owner.name`, and runs the trainer until it stops."""
    original, calls = getattr(owner, name), iter(range(1, 1000))

    def signalled(*args):
        if next(calls) == call:
            os.kill(os.getpid(), kind)
        return original(*args)

    setattr(owner, name, signalled)
    with pytest.raises(SystemExit if kind == signal.SIGTERM else KeyboardInterrupt):
        trainer.run()


@pytest.mark.parametrize(
    ("method", "overrides"),
    [
        ("opd", {"optimizer.schedule": "linear"}),
        ("opd", {"lora.rank": 2, "precision": "bf16"}),
        ("coach", {"feedback.refresh_every": 3, "general.data": "general.txt"}),
        ("coach", {"feedback.refresh_every": 2, "lora.rank": 2}),
        ("align", {"credit.allocation": "random", "imitation.updates": 40, "imitation.rate": 0.02}),
    ],
    ids=str,
)
def test_a_stopped_run_resumes_to_the_same_end(recipe, align_recipe, small_models, monkeypatch, method, overrides):
    monkeypatch.setattr(coach_clients, "open_client", lambda *_: ScriptedCoach(lambda _: "<experience>x</experience>"))
    Path("general.txt").write_text("ghi\njk\nlmno\n")
    Path("teacher.txt").write_text("$context$prompt\n")
    overrides = {"steps": 6, "device": "cpu"} | overrides
    if method == "coach":
        overrides |= {"method": "coach", "teacher": None, "coach.max_tokens": 8, "templates.teacher": "teacher.txt"}
        overrides |= {"eval.prompts": 0}
    elif method == "align":
        recipe = align_recipe
        overrides |= {"matching.encoder": small_models[1], "policy.kl_coef": 0.1, "agent.turns_per_update": 40}
    train(recipe, output="whole", **overrides)
    stopped = Trainer(load_recipe(recipe, output="stopped", **overrides))
    signal_during(stopped, stopped.experiment, "finish_step", 4)
    assert saved_steps("stopped") == ["step-00000004"]
    train(recipe, output="stopped", resume=True, **overrides)
    assert_same_run("whole", "stopped")


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("stage", "saved"), [("sample", 2), ("update", 3), ("evaluate", 2)])
def test_a_signal_saves_the_last_whole_step(make_trainer, recipe, kind, stage, saved):
    options = {"steps": 4, "eval.every": 1, "device": "cpu"}
    train(recipe, output="whole", **options)
    trainer = make_trainer(output="stopped", **options)
    owner, name = (trainer.optimizer, "step") if stage == "update" else (trainer.experiment, stage)
    before = signal.getsignal(kind)
    signal_during(trainer, owner, name, 3, kind)
    assert (saved_steps("stopped"), signal.getsignal(kind)) == ([f"step-{saved:08d}"], before)
    result = train(recipe, output="stopped", resume=True, **options)
    assert list(result.evaluations) == [0, 1, 2, 3, 4]
    ours, theirs = (load_file(f"{run}/model/model.safetensors") for run in ("whole", "stopped"))
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def run_until_killed(recipe, options, calls, in_a_save):
    """Dies at a function's call or return: the given one, counted from the start or from its first write."""
    torch.set_num_threads(1)
    trainer, counting = Trainer(load_recipe(recipe, **options), resume=True), not in_a_save

    def count(frame, _event, _arg):
        nonlocal calls, counting
        counting = counting or frame.f_code.co_name == "write_data"
        calls -= counting
        if calls == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count if calls else None)
    trainer.run()


def test_a_run_killed_at_random_moments_ends_as_an_uninterrupted_one(recipe):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["opdkern.train.experiments.opd", "transformers.models.llama.modeling_llama"])

    def run(output, calls=0, in_a_save=False):
        options = {"output": output, "steps": 16, "checkpoint.every": 1, "device": "cpu"}
        (process := context.Process(target=run_until_killed, args=(recipe, options, calls, in_a_save))).start()
        process.join()
        return process.exitcode

    assert run("whole") == 0
    generator, torn_saves = random.Random(0), 0
    for in_a_save in [False, True] * 5:
        assert run("killed", generator.randint(1, 10_000 if in_a_save else 600_000), in_a_save) == -signal.SIGKILL
        torn_saves += any(Path("killed").glob("checkpoints/*.partial"))
    assert torn_saves >= 2
    assert checkpoints.Checkpoint.latest(Path("killed")).state["step"] > 2
    assert run("killed") == 0
    assert_same_run("whole", "killed")
    assert saved_steps("killed") == ["step-00000015", "step-00000016"]


def test_a_full_disk_leaves_the_last_checkpoint_whole(make_trainer, recipe, caplog):
    options = {"steps": 3, "checkpoint.every": 1, "checkpoint.keep": 1, "device": "cpu", "eval.prompts": 0}
    train(recipe, output="whole", **options)
    trainer, limits = make_trainer(output="full", **options), resource.getrlimit(resource.RLIMIT_FSIZE)
    sample = trainer.experiment.sample

    def fill_the_disk(step, seed):
        if step == 2:  # the kernel now refuses to write past this size, as it does past the end of a disk
            resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
        return sample(step, seed)

    trainer.experiment.sample = fill_the_disk
    try:
        with pytest.raises(Exception, match=os.strerror(errno.EFBIG)):
            trainer.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "checkpoint of step 2 was not written" in caplog.text
    assert saved_steps("full") == ["step-00000001"]
    train(recipe, output="full", resume=True, **options)
    assert_same_run("whole", "full")


def test_the_command_continues_a_finished_run_and_keeps_the_users_files(recipe, capsys):
    assert main(["train", str(recipe), "--resume"]) == 2
    assert "no run to resume" in capsys.readouterr().err
    assert main(["train", str(recipe)]) == 0
    Path("runs/tiny/mine.jsonl").write_text('{"step": 99, "note": "mine"}')
    assert main(["train", str(recipe), "--resume", "--steps", "3"]) == 0
    assert main(["train", "runs/tiny/config.yaml", "--resume", "--steps", "4"]) == 0
    assert "Resuming after step 3" in capsys.readouterr().out
    assert [row["step"] for row in read_jsonl(Path("runs/tiny/metrics.jsonl"))] == [0, 1, 2, 3, 4]
    assert read_jsonl(Path("runs/tiny/mine.jsonl")) == [{"step": 99, "note": "mine"}]
    assert os.listdir("runs") == ["tiny"]


def edit_state(**changes):
    path = Path("run/checkpoints/step-00000002/state.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shard():
    return next(Path("run").glob("checkpoints/*/*.safetensors"))


@pytest.mark.parametrize(
    ("overrides", "damage", "message"),
    [
        ({"optimizer.lr": 0.1}, None, "optimizer.lr is 0.1, but the run in run has 0.005"),
        ({"steps": 1}, None, "steps is 1, but run has made 2 already"),
        ({}, lambda: Path("prompts.txt").write_text("cd\nde\nef\nfc\n"), "prompts or tasks are not those"),
        ({}, lambda: edit_state(format=2), "has format 2, and this opdkern reads 1"),
        ({}, lambda: shard().unlink(), "safetensors is missing"),
        ({}, lambda: os.truncate(shard(), 5000), "cannot be read"),
        ({}, lambda: Path("run/checkpoints").rename("elsewhere"), "has a model but no checkpoint"),
        ({}, lambda: Path("run/config.yaml").unlink(), "is not a run's folder"),
    ],
)
def test_a_resume_that_would_go_wrong_is_refused_and_changes_nothing(recipe, overrides, damage, message):
    train(recipe, output="run")
    if damage:
        damage()

    def contents():
        return {path: path.read_bytes() for path in Path("run").rglob("[!.]*") if path.is_file()}

    before = contents()
    with pytest.raises(ValueError, match=message):
        train(recipe, output="run", resume=True, **overrides)
    assert contents() == before


def test_a_folder_in_use_is_not_resumed(make_trainer, recipe):
    running = make_trainer(output="run")
    with pytest.raises(ValueError, match="in use by a run that is still going"):
        train(recipe, output="run", resume=True)
    assert running.run().evaluations


def test_a_checkpoint_holds_no_pickle_and_can_be_turned_off(recipe):
    files = train(recipe).folder.glob("checkpoints/*/*")
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert not (train(recipe, checkpoint={"keep": 0}).folder / "checkpoints").exists()
