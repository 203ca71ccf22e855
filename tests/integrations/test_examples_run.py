import runpy
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from train.tiny_models import make_module, make_tokenizer, save

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs an example on tiny models. Returns the last figure that it prints, averaged over early and late steps."""

    def run(name, *roles):
        options = ["--steps=16", "--tokens=6", "--lr=0.01"] if roles else []
        for seed, role in enumerate(roles):
            module = make_module(seed=seed, num_hidden_layers=1, max_position_embeddings=256)
            options.append(f"--{role}={save(tmp_path / role, module, make_tokenizer(chat=True))}")
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *options])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        figures = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
        return statistics.mean(figures[:3]), statistics.mean(figures[-3:])

    return run


@pytest.mark.parametrize("example", [("opd", "student", "teacher"), ("context_distillation", "student")])
def test_the_divergence_falls(run, example):
    early, late = run(*example)
    assert late < 0.8 * early


@pytest.mark.parametrize("example", [("custom_objective", "student"), ("span_credit",)])
def test_the_reward_rises(run, example):
    early, late = run(*example)
    assert late > early + 0.15


def test_no_host_is_imported_unasked():
    code = "import sys, opdkern.integrations.liger; sys.exit(bool({'trl', 'liger_kernel', 'verl'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
