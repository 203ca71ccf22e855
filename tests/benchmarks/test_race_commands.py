"""The two commands, as a user runs them, and their verdicts."""

import json
import math
import os
import subprocess
import sys

import pytest

from benchmarks import alternate, gpu_check, memory, publish, race, report
from benchmarks.measure import Row


def test_a_missing_peer_is_a_row_and_the_rest_are_measured(tmp_path):
    (tmp_path / "liger_kernel.py").write_text("raise ModuleNotFoundError(name='liger_kernel')")
    options = "--device cpu --states tiny --tokens 48 --seconds 0 --losses jsd --contenders liger eager"
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.race", *options.split(), "--json", tmp_path / "race.json"],
        cwd=gpu_check.ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        text=True,
    )
    liger, eager = json.loads((tmp_path / "race.json").read_text())["rows"]
    assert liger["failure"] == "not installed: liger_kernel"
    assert liger["failure"] in printed
    assert eager["failure"] is None
    assert len(eager["gradient_errors"]) == 2


def test_a_saved_race_with_workspaces_becomes_a_table_and_a_plot(tmp_path, capsys):
    options = "--device cpu --states tiny --tokens 48 --seconds 0 --losses jsd --contenders opdkern --max-workspace 1"
    command = [sys.executable, "-m", "benchmarks.race", *options.split(), "--json", tmp_path / "race.json"]
    printed = subprocess.check_output(command, cwd=gpu_check.ROOT, text=True)
    publish.main([str(tmp_path / "race.json"), "--plot", str(tmp_path / "race.svg")])
    table = capsys.readouterr().out
    assert "| opdkern, workspace of 1 MiB |" in table
    assert table in printed
    assert "max_workspace" in (tmp_path / "race.svg").read_text()


def test_alternating_gives_each_contender_a_row(capsys, monkeypatch):
    monkeypatch.setattr(memory, "keep_freed_memory", lambda: None)  # it would outlast the test
    options = "--device cpu --states tiny --tokens 16 --rounds 2 --losses jsd opd_advantages --contenders floor opdkern"
    alternate.main(options.split())
    rows = [line.split()[1] for line in capsys.readouterr().out.splitlines() if " to " in line]
    assert rows == ["floor", "opdkern", "opdkern"]


@pytest.mark.parametrize(
    ("contender", "value_error", "gradient_error", "expected"),
    [
        ("liger", 0.001, 0.05, ""),
        ("liger", 0.5, 0.0, "VALUE"),
        ("liger", math.nan, 0.0, "VALUE"),
        ("opdkern", 0.0, 0.05, "GRADIENT"),
        ("opdkern", 0.0, math.nan, "GRADIENT"),
    ],
)
def test_disagreement_is_flagged(contender, value_error, gradient_error, expected):
    row = Row("jsd", 1, contender, value_error=value_error, gradient_errors=[0.0, gradient_error])
    assert report.problem(row).split(" ")[0] == expected


@pytest.mark.parametrize(
    "options", ["--tokens 0", "--contenders trl --losses top_k", "--max-workspace 64 --contenders eager"]
)
def test_an_option_that_cannot_act_is_refused(options, capsys):
    with pytest.raises(SystemExit):
        race.parse_arguments(options.split())
    assert options.split()[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("code", "seconds", "verdict"),
    [("pass", 60, "ok"), ("exit(3)", 60, "exit status 3"), ("import time; time.sleep(60)", 0, "out of time")],
)
def test_a_stage_of_the_gpu_check_reports_how_it_ended(tmp_path, code, seconds, verdict):
    assert verdict in gpu_check.run_stage(["-c", code], dict(os.environ), tmp_path / "stage.log", seconds)


@pytest.mark.parametrize(("fast_bf16", "dtype"), [(True, "bf16"), (False, "fp32")])
def test_peers_are_not_raced_in_emulated_bf16_unless_asked(monkeypatch, fast_bf16, dtype):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: fast_bf16)
    assert race.parse_arguments(["--device", "cpu"]).dtype == dtype
    assert race.parse_arguments(["--device", "cpu", "--dtype", "bf16"]).dtype == "bf16"
