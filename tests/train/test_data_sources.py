import json
import re
import sys
from pathlib import Path

import pytest

from opdkern.tasks.columns import Columns
from opdkern.tasks.prompts import read_prompts

ROWS = [{"prompt": 'Café, "au" lait;\nplease', "answer": "007"}, {"prompt": "NA", "answer": "1.50"}]
EXPECTED = [tuple(row.values()) for row in ROWS]
CELL = '"Café, ""au"" lait;\nplease"'


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(source, **columns):
    return [(prompt.messages[-1]["content"], prompt.answer) for prompt in read_prompts(source, Columns(**columns))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", f"prompt,answer\n{CELL},007\nNA,1.50"),
        ("p.CSV", f"\nPROMPT ; Answer;\n;;\n{CELL}; 007;\n\nNA;1.50;\n;;\n"),
        ("p.csv", f'sep=;\nMy prompts, final;\n"answer";"prompt"\n007;{CELL}\n"answer";"prompt"\n1.50;NA'),
        ("p.csv", f",question,solution\n0,{CELL},007\n1,NA,1.50"),
        ("p.tsv", f"problem\tanswer\n{CELL}\t007\nNA\t1.50"),
        ("p.json", json.dumps(ROWS, indent=2)),
        ("p.json", json.dumps({"version": 1, "data": ROWS})),
        ("p.json", "\n".join(map(json.dumps, ROWS))),
        ("p.jsonl", "\n".join(json.dumps({key.title(): value for key, value in row.items()}) for row in ROWS)),
    ],
)
def test_text_files_as_people_save_them_need_no_library(monkeypatch, name, text):
    monkeypatch.setitem(sys.modules, "datasets", None)
    Path(name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read(name) == EXPECTED


def test_in_a_lone_column_commas_and_semicolons_are_text():
    Path("p.csv").write_text('Prompt\nOne, two; three\n"Four, five"\n')
    assert read("p.csv") == [("One, two; three", None), ("Four, five", None)]


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_messages_in_a_cell(write):
    cell = write([{"role": "user", "content": "it's"}]).replace('"', '""')
    Path("p.csv").write_text(f'messages\n"{cell}"')
    assert read("p.csv") == [("it's", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Frage;Antwort\na;1", "line 1: no column prompt, messages, problem or question among ['Frage', 'Antwort']"),
        ("prompt,Prompt\na,b", "line 1: two columns are called 'prompt'"),
        ('prompt,answer\n"a\nb",1\nc, d,2', "line 4: more cells than the header has"),
        ('prompt,answer\na,1\n"b,2\nc,3', "line 3: a quote is out of place"),
        ("prompt,answer\na,1\nb;2", "line 3: 'b;2' has no ',' in it"),
        ("prompt,answer\n,1", "line 2: the prompt is empty"),
        ("prompt;answer\na;3,5", "line 2: the comma in the answer '3,5' may mark decimals, thousands or a list"),
        ("prompt\n[{'role': 'user'} {'role': 'user'}]", "line 2: a cell starts like a list of messages"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_line(text, message):
    Path("p.csv").write_text(text)
    with pytest.raises(ValueError, match=re.escape(f"p.csv, {message}")):
        read("p.csv", graded=True)


def test_a_named_column_never_falls_back_to_a_usual_one():
    Path("p.json").write_text(json.dumps(ROWS))
    assert read("p.json", prompt="Answer", answer="prompt") == [row[::-1] for row in EXPECTED]
    for column in ("prompt", "answer"):
        with pytest.raises(ValueError, match=rf"p\.json, row 1: .*'gold' \(columns\.{column}\)"):
            read("p.json", **{column: "gold"})


def test_verls_layout_from_parquet_a_saved_folder_and_a_repository(monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    rows = [
        {"prompt": [{"role": "user", "content": text}], "reward_model": {"style": "rule", "ground_truth": answer}}
        for text, answer in EXPECTED
    ]
    table = datasets.Dataset.from_list(rows)
    Path("owner/name").mkdir(parents=True)  # `datasets` takes a folder in place of a repository of that name
    table.to_parquet("owner/name/test.parquet")
    datasets.DatasetDict(test=table).save_to_disk("saved")
    assert read("owner/name/test.parquet") == read("saved/test") == read("hf:owner/name:test") == EXPECTED
    assert read("hf:owner/name:default:test[1:]") == EXPECTED[1:]
    for source, message in [
        ("saved", "holds several splits"),
        ("owner", "a folder that `save_to_disk` did not write"),
        ("hf:owner/name", "hf:OWNER/NAME:SPLIT"),
        ("hf:owner/name:train", 'cannot be loaded: Unknown split "train"'),
    ]:
        with pytest.raises(ValueError, match=message):
            read(source)
