import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

import pytest
import yaml

from opdkern.cli import main
from opdkern.report.charts import chart
from opdkern.report.page import figure, write_report
from opdkern.report.runs import read_runs

HOSTILE = "<script>alert('é')</script>\"><img src=x>{{ 7 * 7 }}&amp;"


class Page(HTMLParser):
    """The report as a tree. Every tag must be closed in order."""

    def __init__(self, path):
        super().__init__()
        self.open = [Element("page")]
        self.feed(Path(path).read_text(encoding="utf-8"))
        (self.root,) = self.open

    def handle_starttag(self, tag, attrs):
        element = SubElement(self.open[-1], tag, dict(attrs))
        if tag not in ("meta", "input", "br"):
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        SubElement(self.open[-1], "data").text = data

    def all(self, path):
        return self.root.findall(f".//{path}")

    def texts(self, path):
        return [text_of(element) for element in self.all(path)]


def text_of(element):
    return " ".join("".join(element.itertext()).split())


def make_run(name="run", settings=(), **logs):
    folder = Path(name)
    folder.mkdir(parents=True)
    config = {"method": "opd", "student": "small", "teacher": "big", "steps": 9} | dict(settings)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    for log, rows in logs.items():
        (folder / f"{log}.jsonl").write_text("".join(json.dumps({"step": 1, **row}) + "\n" for row in rows))
    return folder


def response(pieces, advantages, **more):
    row = {"prompt": "why", "stopped": True, "grade": None, "signal": "teacher"}
    return row | {"pieces": pieces, "advantages": advantages} | more


def episode(number, task, weights, spans, text="go"):
    turn = dict.fromkeys(("message", "response", "action", "teacher"), text) | {"valid": True, "sources": [[4, 2]]}
    turns = [turn | {"weight": weight} for weight in weights]
    return {"episode": number, "task": task, "reward": 1, "advantage": 0.5, "spans": spans, "turns": turns}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_text_stays_text_everywhere_and_the_page_loads_nothing():
    folder = make_run(
        "a&amp;b",
        {"student": HOSTILE, "teacher": HOSTILE},
        metrics=[{HOSTILE: 1.0}],
        alarms=[{"alarm": HOSTILE, "message": HOSTILE}],
        tokens=[response([HOSTILE, "\ud83d"], [1, -1], prompt=HOSTILE, stopped=False)],
        advice=[dict.fromkeys(("prompt", "response", "advice", "dropped"), HOSTILE) | {"score": None}],
        trajectories=[episode(0, HOSTILE, [1], [1], HOSTILE)],
        samples=[{"prompt": [{"content": HOSTILE}], "response": HOSTILE, "stopped": True, "actions": [HOSTILE]}],
    )
    page = Page(write_report([folder, make_run("other")]))
    assert not page.all("script") + page.all("img") + page.all("link") + page.all("*[@src]") + page.all("*[@href]")
    assert not re.search(r"url\(|@import", page.texts("style")[0])
    assert page.texts("div[@class='text tokens']/span")[0] == HOSTILE
    assert page.texts("div[@class='text']") == [HOSTILE] * 9
    assert page.texts("p[@class='alarm']") == [f"a&amp;b, step 1: {HOSTILE}. {HOSTILE}"]
    assert [found.get("data-metric") for found in page.all("figure")] == [HOSTILE]


def test_tokens_are_coloured_by_advantage_and_split_characters_are_joined():
    row = response(["a", "", "猫", " b", "?", "<end>"], [20, -1, -2, 0, None, 0.5])
    spans = Page(write_report([make_run(tokens=[row])])).all("div[@class='text tokens']/span")
    assert [(text_of(span), span.get("class"), span.get("title")) for span in spans] == [
        ("a", "up s6", "20"),
        ("猫", "down s4", "-3 over 2 tokens"),
        ("b", "", "0"),
        ("?", "unknown", "nan"),
        ("<end>", "up s1", "0.5"),
    ]


def test_advice_stands_with_its_response_and_is_shown_once():
    advice = [{"prompt": "why", "response": r, "score": 4, "advice": f"on {r}", "dropped": None} for r in ("no", "so")]
    page = Page(write_report([make_run(tokens=[response(["s", "o", "<end>"], [0, 0, 0])], advice=advice)]))
    assert page.texts("article[@class='response']/div[@class='advice']") == ["Coach: 4 out of 10 on so"]
    assert page.texts("div[@class='advice']/div") == ["on so", "on no"]


def test_episodes_show_their_spans_and_weights_and_the_most_reweighted_come_first():
    rows = [episode(0, "flat", [1, 1], [2]), episode(1, "moved", [0.5, 1, 1.5], [2, 1])]
    page = Page(write_report([make_run(metrics=[{}], trajectories=rows)], examples=1))
    assert page.texts("h4") == ["moved"]
    assert page.texts("span[@class='span']") == ["go0.50 go1.00", "go1.50"]
    assert page.texts("details[@class='episode']//td/small") == ["like episode 4, turn 2"] * 3


def test_held_out_answers_are_paired_by_prompt():
    rows = [
        {"step": step, "prompt": [{"content": prompt}], "response": f"{prompt}{step}", "stopped": True}
        for step, prompts in ((0, "abc"), (2, "abc"), (4, "bc"))
        for prompt in prompts
    ]
    assert Page(write_report([make_run(samples=rows)])).texts("td/div") == ["b", "b0", "b4", "c", "c0", "c4"]


def test_runs_are_compared_without_their_free_form_settings():
    for name, rate, kl in (("one/run", 0.1, 0.5), ("two/run", 0.2, 0.25)):
        settings = {"optimizer": {"lr": rate}, "coach": {"request_options": {"key": f"secret{rate}"}}}
        make_run(name, settings, metrics=[{"step": 0, "eval/kl": 2}, {"step": 4, "eval/kl": kl, "eval/kl_se": 0.1}])
    page = Page(path := write_report(["one", "two/run", "one/run"]))
    assert path == Path("report.html")
    assert page.texts("table[@id='runs']/tr")[2] == "two/run opd small teacher: big 4 of 9 2 → 0.25 ± 0.1 none"
    assert page.texts("table[@id='differences']//code") == ["optimizer.lr"]
    assert page.texts("table[@id='differences']//td") == ["0.1", "0.2"]
    assert [len(page.all(tag)) for tag in ("figure", "polyline", "polygon")] == [1, 2, 2]
    assert "secret" not in path.read_text(encoding="utf-8")


def test_a_long_run_makes_a_small_page_that_keeps_its_spikes_and_alarms():
    folder = make_run(
        metrics=[{"step": step, "loss": 50 if step == 777 else 1} for step in range(1, 5001)],
        tokens=[response(["ab"] * 4000, [1] * 4000, step=step) for step in range(1, 21)],
        alarms=[{"step": 7, "alarm": "test", "message": "Look."}],
    )
    page = Page(path := write_report([folder], steps=2))
    assert path.stat().st_size < 300_000
    assert page.texts("label") == ["run", "Step 1", "Step 7, alarm", "Step 20"]
    assert page.texts("em") == ["[... 2500 tokens left out ...]"] * 3
    assert max(point.high for point in chart("loss", read_runs([folder])).lines[0].points) == 50


@pytest.mark.parametrize("values", [[0, 0], [-3], [1, 1 + 1e-12], [1e-9, 3e-9], [-0.31, 12], [16000, 16384], [1e30, 2]])
def test_an_axis_holds_its_values_under_distinct_labels(values):
    runs = read_runs([make_run(metrics=[{"step": step, "loss": value} for step, value in enumerate(values)])])
    axis = chart("loss", runs).y
    assert all(-1e-9 <= axis(value) <= 1 + 1e-9 for value in values)
    assert 2 <= len({figure(tick, 5) for tick in axis.ticks}) == len(axis.ticks) <= 7


def test_a_run_opens_before_its_first_step_and_after_a_kill(capsys):
    folder = make_run()
    assert main(["report", "run"]) == 0
    assert Page(capsys.readouterr().out.strip()).texts("p") == ["No step has been logged yet."]
    (folder / "metrics.jsonl").write_bytes(b'{"step": 1, "loss": 2, "lr": null}\r\n{"step": 2, "caf\xc3')
    assert main(["report", "run"]) == 0
    assert Page(folder / "report.html").texts("figcaption") == ["Loss 2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere is not a folder"),
        (["empty"], "there is no config.yaml"),
        (["damaged"], "metrics.jsonl, line 1: expected a JSON object"),
        (["run", "--output", "run/config.yaml"], "exists and is not a report"),
        (["run", "--output", "empty"], "is a folder"),
        (["run", "--steps", "-1"], "at least 0"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(capsys, arguments, message):
    before = (make_run() / "config.yaml").read_text()
    (make_run("damaged") / "metrics.jsonl").write_text('{"step": 1, "lo\n{"step": 2}\n')
    Path("empty").mkdir()
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert Path("run/config.yaml").read_text() == before
