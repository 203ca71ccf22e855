import json
from pathlib import Path

import pytest
from coach_fixtures import ScriptedCoach, block
from tiny_models import read_jsonl

from opdkern.cli import main
from opdkern.tasks.guidance import rubrics_of
from opdkern.tasks.prompts import read_prompts
from opdkern.train.experiments import coach_clients

ROWS = [{"prompt": "é", "id": 1}, {"prompt": "b", "rubrics": ["mine"]}, "c", "c", {"prompt": "d", "rubrics": None}]
EXPECTED = ["- é", "- mine", "- c", "- c", "- d"]


def writes(request):
    return f"Sure.\n<rubrics>\n- {block(request, 'prompt')}\n</rubrics>"


@pytest.fixture
def coach(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    coach = ScriptedCoach(writes)
    monkeypatch.setattr(coach_clients, "check_client", lambda *_: None)
    monkeypatch.setattr(coach_clients, "open_client", lambda _: coach)
    return coach


def run(output="out.jsonl", data="in.jsonl"):
    return main(["rubrics", "coach", "--data", data, "--output", output])


def written():
    return [rubrics_of(row) for row in read_prompts("out.jsonl")]


def test_only_missing_rubrics_are_written_and_the_rest_is_kept(coach):
    before = Path("in.jsonl").read_bytes()
    assert (run(), written(), len(coach.requests)) == (0, EXPECTED, 4)
    assert read_prompts("out.jsonl")[0].fields["id"] == 1
    assert (run(), written(), len(coach.requests)) == (0, EXPECTED, 4)
    assert Path("in.jsonl").read_bytes() == before


def test_it_resumes_from_a_cut_anywhere(coach):
    run()
    whole = Path("out.jsonl").read_bytes()
    for size in (0, 5, whole.index("é".encode()) + 1, whole.index(b"\n"), len(whole) // 2, len(whole) - 3):
        Path("out.jsonl").write_bytes(whole[:size])
        assert (run(), Path("out.jsonl").read_bytes()) == (0, whole)


def test_failures_are_left_out_and_retried(coach, capsys):
    coach.script = lambda request: "No." if block(request, "prompt") == "d" else writes(request)
    assert (run(), written()) == (1, EXPECTED[:-1])
    assert "1 left out: nothing usable in <rubrics> tags" in capsys.readouterr().out
    coach.script = writes
    assert (run(), written(), len(coach.requests)) == (0, EXPECTED, 5)


@pytest.mark.parametrize("output", ["in.jsonl", "link.jsonl", "other.jsonl", "notes.jsonl"])
def test_the_input_and_other_files_are_never_written_to(coach, output):
    Path("link.jsonl").hardlink_to("in.jsonl")
    Path("other.jsonl").write_text('{"prompt": "z", "rubrics": "r"}\n')
    Path("notes.jsonl").write_text("my notes")
    before = Path(output).read_bytes()
    assert (run(output), Path(output).read_bytes(), coach.requests) == (2, before, [])


def test_the_releases_parquet_loads_as_it_is(coach):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    prompts = [[{"content": text, "role": "user"}] for text in "ab"]
    parquet.write_table(pyarrow.table({"prompt": prompts, "rubric_list_string": ["1. Be right.", None]}), "p.parquet")
    assert [(p.messages, rubrics_of(p)) for p in read_prompts("p.parquet")] == [
        (prompts[0], "1. Be right."),
        (prompts[1], ""),
    ]
    assert (run(data="p.parquet"), written()) == (0, ["1. Be right.", "- b"])
    assert read_jsonl(Path("out.jsonl"))[0]["prompt"] == prompts[0]
    Path("p.parquet").write_text("not a table")
    with pytest.raises(ValueError, match="cannot be read as Parquet"):
        read_prompts("p.parquet")


def test_rubric_items_are_rendered_one_a_line(tmp_path):
    items = [{"title": "Tone", "description": "Is rude.", "weight": -2}, {"description": "Rhymes."}, "Is short."]
    (tmp_path / "p.jsonl").write_text(json.dumps({"prompt": "p", "rubrics": items}))
    assert rubrics_of(read_prompts(tmp_path / "p.jsonl")[0]) == "- Tone (weight -2): Is rude.\n- Rhymes.\n- Is short."
