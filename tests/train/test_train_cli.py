import subprocess
import sys
from pathlib import Path

import pytest
import torch

from opdkern import kernels
from opdkern.cli import main
from opdkern.train import load_recipe
from opdkern.train.recipe import SETTINGS


def run_without_the_train_extra(*arguments):
    code = (
        "import runpy, sys; sys.modules.update(transformers=None, yaml=None, tqdm=None); "
        "runpy.run_module('opdkern', run_name='__main__')"
    )
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=False)


def test_train_with_overrides(recipe, capsys):
    flags = "--output 2027 --steps 3 --optimizer.lr=1e-3 --batch-size 4 --loss.kind sampled --loss.regulation clip"
    assert main(["train", str(recipe), *flags.split(), "--loss.bounds", "[-2, 1]"]) == 0
    config = load_recipe("2027/config.yaml")
    assert (config.steps, config.optimizer.lr, config.batch_size, config.loss.bounds) == (3, 1e-3, 4, (-2, 1))
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("before:", "after:", "Held-out KL:", str(Path("2027/model"))))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stpes 3", "unknown setting stpes; did you mean steps?"),
        ("--loss jsd", "unknown setting loss; did you mean loss.kind?"),
        ("--steps many", "steps must be a whole number, got 'many'"),
        ("--optimizer.lr -0.1", "optimizer.lr must be above 0, got -0.1"),
        ("--loss.kind smapled", "got 'smapled'; did you mean sampled?"),
        ("--loss.bounds [1", "--loss.bounds [1"),
        ("--loss.top_k 99", "loss.top_k is 99, but the vocabulary has 32 tokens"),
        ("--data nothing.jsonl", "data 'nothing.jsonl' is not a file"),
        ("--teacher ./nowhere", "teacher './nowhere' cannot be loaded"),
        ("--device gpu", "device 'gpu' cannot be used"),
        ("--device cuda:99", "device 'cuda:99' cannot be used"),
        ("--sampling.max_tokens 128", "sampling.max_tokens is 128, which leaves no room for a prompt"),
        ("--output .", "output '.' already exists"),
        ("--output prompts.txt", "output 'prompts.txt' already exists"),
    ],
)
def test_bad_input_is_a_message_before_any_model_loads(recipe, no_weights, capsys, flags, message):
    assert main(["train", str(recipe), *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_mistyped_recipe_name(capsys):
    assert main(["train", "opd_demo"]) == 2
    assert "did you mean opd-demo?" in capsys.readouterr().err


def test_only_training_runs_in_several_processes(recipe, no_weights, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["eval", str(recipe)]) == 2
    assert "WORLD_SIZE is 2" in capsys.readouterr().err


def test_help_lists_every_setting(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    printed = capsys.readouterr().out
    assert all(f"--{key} " in printed for key in SETTINGS)


def test_doctor_needs_only_torch():
    result = run_without_the_train_extra("doctor")
    assert result.returncode == 0, result.stderr
    assert torch.__version__ in result.stdout
    assert kernels.explain(torch.device("cpu")) in result.stdout


def test_train_says_what_to_install():
    result = run_without_the_train_extra("train", "opd-demo")
    assert result.returncode == 2
    assert "pip install 'opdkern[train]'" in result.stderr
    assert "Traceback" not in result.stderr
