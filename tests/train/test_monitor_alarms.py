import random
from pathlib import Path

import pytest
import torch
from tiny_models import BOT, END, TOKENS, USER, make_module, make_tokenizer, read_jsonl, save

from opdkern.train.monitor.alarms import ALARMS

SOLUTION, STUB, FILLER = ([TOKENS.index(letter) for letter in text] for text in ("ghijklmn", "z", "y" * 12))
HEALTHY = {
    "advantage/response_mean": -0.5,
    "advantage/stop": -0.2,
    "response_length": 100,
    "response_length_median": 100,
    "cut_off_fraction": 0.47,
    "accuracy": 0.4,
    "informativeness": 0.02,
}
PADDED = {"advantage/response_mean": -0.2, "response_length": 125, "cut_off_fraction": 0.7, "accuracy": 0.2}
STUBS = {"advantage/response_mean": -0.1, "response_length_median": 10, "cut_off_fraction": 0.0, "accuracy": 0.05}


def history(end, start=(), *, steps=200, begin=100, over=1, batch=128, seed=0):
    """Noisy metrics that move from healthy to `end` over some steps. A metric that ends as None is never logged."""
    generator, first, rows = random.Random(seed), HEALTHY | dict(start), []
    for step in range(1, steps + 1):
        row, moved = {"step": step, "responses": batch}, min(1, max(0, (step - begin) / over))
        for name, value in first.items():
            if (last := end.get(name, value)) is not None:
                mean = value + moved * (last - value)
                if name in ("cut_off_fraction", "accuracy"):
                    row[name] = sum(generator.random() < mean for _ in range(batch)) / batch
                else:
                    row[name] = generator.gauss(mean, max(0.3, abs(mean) / 2) / batch**0.5)
        rows.append(row)
    return rows


def raised(rows):
    """Each alarm's first step and message."""
    found = {}
    for step in range(1, len(rows) + 1):
        for name, check in ALARMS.items():
            if name not in found and (message := check(rows[:step])):
                found[name] = (step, message)
    return found


@pytest.mark.parametrize(
    ("rows", "name", "latest"),
    [
        (history(PADDED), "endless exploration", 105),
        (history(PADDED, over=100), "endless exploration", 200),
        (history(PADDED, over=50, batch=16), "endless exploration", 200),
        (history(PADDED | {"accuracy": None}), "endless exploration", 105),
        (history(STUBS), "abrupt degeneration", 105),
        (history(STUBS | {"accuracy": None, "advantage/stop": -4}), "abrupt degeneration", 105),
        (history({"informativeness": -0.05}), "misleading teacher", 125),
    ],
    ids=["padding", "slowly", "in small batches", "ungraded", "stubs", "ungraded stubs", "a misleading teacher"],
)
def test_a_failing_history_raises_its_alarm_alone_and_soon(rows, name, latest):
    found = raised(rows)
    assert list(found) == [name]
    assert 100 < found[name][0] <= latest


@pytest.mark.parametrize(
    "rows",
    [
        history({"advantage/response_mean": -0.1}, begin=0, over=200, batch=8),
        history(PADDED | {"accuracy": 0.7}),
        history(PADDED | {"advantage/response_mean": -0.8}),
        history(STUBS | {"accuracy": None}),
        history(STUBS | {"accuracy": 0.7, "advantage/stop": -4}),
        history(STUBS | {"response_length_median": 60}),
        history({"informativeness": 0.1}, {"informativeness": -0.2}, begin=0, over=40),
        history(PADDED | {"advantage/response_mean": None}),
    ],
    ids=["noise", "longer and better", "no gain", "brevity", "brief and better", "shorter", "improving", "no teacher"],
)
def test_a_look_alike_raises_none(rows):
    assert raised(rows) == {}


def test_padding_after_a_forbidden_stop_points_to_the_template():
    plain, forbidden = (raised(history(PADDED, {"advantage/stop": stop}))["endless exploration"] for stop in (-1, -25))
    assert "loss.regulation" in plain[1]
    assert "prompts.template" in forbidden[1]


def test_a_coachs_score_stands_in_for_accuracy():
    assert list(raised(history(STUBS | {"accuracy": None, "reward": 2}, {"reward": 6}))) == ["abrupt degeneration"]


@pytest.fixture(scope="module")
def habits(tmp_path_factory):
    """Models that mostly give a solution, a stub or endless filler, and sometimes each of the other two."""
    root, folders = tmp_path_factory.mktemp("habits"), {}
    for name, usual in (("solver", SOLUTION), ("quitter", STUB), ("rambler", FILLER)):
        module = make_module(initializer_range=0.05, num_hidden_layers=1)
        answers = [[END, BOT, *answer, *[END] * 12][:14] for answer in [usual] * 13 + [SOLUTION, STUB, FILLER]]
        optimizer = torch.optim.AdamW(module.parameters(), lr=1e-2)
        for _ in range(60):
            ids = torch.cat([torch.full((16, 1), USER), torch.randint(6, 10, (16, 3)), torch.tensor(answers)], dim=1)
            module(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        folders[name] = save(root / name, module, make_tokenizer(chat=True))
    return folders


@pytest.mark.parametrize(
    ("student", "teacher", "graded", "overrides", "expected"),
    [
        ("solver", "rambler", True, {"optimizer.lr": 0.0005}, ["endless exploration"]),
        ("solver", "quitter", True, {}, ["abrupt degeneration"]),
        ("solver", "quitter", True, {"optimizer.lr": 1e-6, "steps": 28, "batch_size": 64}, ["misleading teacher"]),
        ("solver", "quitter", False, {}, []),
        ("quitter", "solver", True, {"steps": 25}, []),
    ],
    ids=["padding", "stubs", "a misleading teacher", "brevity", "a good teacher"],
)
def test_real_runs(make_trainer, habits, caplog, student, teacher, graded, overrides, expected):
    Path("solved.py").write_text("def solved(response, **_):\n    return float('ghijklmn' in response)\n")
    settings = {"steps": 20, "batch_size": 32, "sampling.max_tokens": 12, "optimizer.lr": 0.002, "eval.prompts": 0}
    settings |= {"grader.kind": "function", "grader.function": "solved.py:solved"} if graded else {}
    result = make_trainer(student=habits[student], teacher=habits[teacher], **settings | overrides).run()

    log = result.folder / "alarms.jsonl"
    rows = read_jsonl(log) if log.exists() else []
    assert [row["alarm"] for row in rows] == expected
    for row in rows:
        assert row["message"] in result.summary()
        assert caplog.text.count(row["message"]) == 1
        assert row["step"] in [record["step"] for record in read_jsonl(result.folder / "tokens.jsonl")]
