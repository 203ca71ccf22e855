import json
import re
from pathlib import Path

import pytest
from tiny_models import BOT, END, TOKENS, USER, make_tokenizer

from opdkern.tasks.encoding import PromptEncoder
from opdkern.tasks.prompts import read_prompts, shuffled_batches

QUESTION = [{"role": "user", "content": "café\u2028?"}]


@pytest.mark.parametrize(
    "row",
    [
        "café\u2028?",
        {"prompt": "café\u2028?", "answer": 4},
        {" Question": "café\u2028?"},
        {"prompt": QUESTION},
        {"prompt": None, "messages": [QUESTION[0] | {"tool_calls": None}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "café\u2028?"}]}]},
        {"conversations": [{"from": "human", "value": "café\u2028?"}, {"from": "gpt", "value": "no"}]},
        {"chosen": [*QUESTION, {"role": "assistant", "content": "yes"}], "rejected": []},
        {"messages": QUESTION},
        {"messages": [*QUESTION, {"role": "assistant", "content": "a reference answer"}]},
    ],
)
def test_jsonl_layouts_as_windows_saves_them(tmp_path, row):
    path = tmp_path / "p.jsonl"
    path.write_text(f"{json.dumps(row, ensure_ascii=False)}\n\n" * 2, encoding="utf-8-sig", newline="\r\n")
    assert [(p.messages, p.place) for p in read_prompts(path)] == [(QUESTION, f"{path}, line {n}") for n in (1, 3)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "cut', "not JSON (Invalid control character at line 3, column 16)"),
        ('{"query": "c"}', "no column prompt, messages, problem or question among ['query']"),
        ('{"problem": "c", "question": "d"}', "both 'problem' and 'question' could be the prompt"),
        ('{"prompt": "c", "Prompt": "d"}', "two columns are called 'prompt'"),
        ('[{"role": "user", "content": [{"type": "image"}]}]', "a message needs text under 'role' and 'content'"),
        ('{"prompt": 7}', "a prompt must be text or a list of messages, got 7"),
        ('{"prompt": ""}', "the prompt is empty"),
        ('{"messages": []}', "the prompt is empty"),
        ('{"messages": [{"from": "human"}]}', "a message needs text under 'role' and 'content'"),
        ('{"messages": [{"role": "User", "content": "c"}]}', "role must be one of system, developer, user"),
        (json.dumps({"prompt": "c" * 200}), "the prompt has 203 tokens and the limit is 122"),
    ],
)
def test_a_bad_row_is_placed_before_any_model_loads(make_trainer, no_weights, line, message):
    Path("p.jsonl").write_text(f'"c"\n\n{line}\n')
    with pytest.raises(ValueError, match=re.escape(f"p.jsonl, line 3: {message}")):
        make_trainer(data="p.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "café".encode("cp1252"), "save it as UTF-8"),
        ("p.txt", b"\n\n", "holds no prompts"),
        ("p.txt", b"cd", "every prompt in data 'p.txt' is held out"),
        ("p.xlsx", b"prompt\ncd", "must end in .jsonl, .json, .csv"),
    ],
)
def test_a_bad_file_is_refused(make_trainer, no_weights, name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        make_trainer(data=name)


def test_overlong_prompts_can_be_dropped(make_trainer, caplog):
    Path("p.txt").write_text("c\ncdefcdef\nd")
    trainer = make_trainer(data="p.txt", prompts={"max_tokens": 5, "overlong": "drop"}, eval={"prompts": 0})
    assert [prompt.messages[0]["content"] for prompt in trainer.experiment.prompts] == ["c", "d"]
    assert "Dropped 1 of 3" in caplog.text


@pytest.mark.parametrize(
    ("settings", "ids"),
    [
        ({}, (USER, TOKENS.index("c"), END, BOT)),
        ({"template_options": {"lead": "o"}}, (USER, TOKENS.index("c"), END, BOT, TOKENS.index("o"))),
        ({"template": "plain"}, (TOKENS.index("c"),)),
    ],
)
def test_templates(make_trainer, settings, ids):
    Path("p.txt").write_text("c")
    assert make_trainer(data="p.txt", prompts=settings, eval={"prompts": 0}).experiment.prompts[0].ids == ids


def test_a_template_option_that_cannot_act_is_refused(make_trainer, no_weights):
    with pytest.raises(ValueError, match="'enable_thinking', which the chat template in use never reads"):
        make_trainer(prompts={"template_options": {"enable_thinking": False}})


def test_held_out_prompts_are_never_trained_on_even_when_repeated(make_trainer):
    Path("twice.txt").write_text((Path("prompts.txt").read_text() + "\n") * 2)
    first, second = (make_trainer(data="twice.txt", seed=seed) for seed in (0, 1))
    assert first.experiment.held_out == second.experiment.held_out != []
    assert {p.ids for p in first.experiment.prompts}.isdisjoint(p.ids for p in first.experiment.held_out)


def test_every_prompt_is_dealt_before_any_repeats():
    batches = shuffled_batches(range(10), 4, seed=0)
    dealt = [prompt for _ in range(5) for prompt in next(batches)]
    assert sorted(dealt[:10]) == sorted(dealt[10:]) == list(range(10))
    assert dealt[:10] != dealt[10:]


def test_a_chat_marker_inside_a_message_stays_text():
    tokenizer = make_tokenizer(chat=True, tokens=[*TOKENS, "<", ">"])
    encoder, content = PromptEncoder(tokenizer, {}), "a<end><bot>b<<eos>"
    ids = encoder([{"role": "user", "content": content}])
    assert [token for token in ids if token <= BOT] == [USER, END, BOT]
    assert tokenizer.decode(list(ids[1:-2])) == content
    assert encoder.text(content) == ids[1:-2]


def test_named_columns_and_instructions_reach_the_prompts(make_trainer):
    own = [{"role": "system", "content": "e"}, {"role": "user", "content": "d"}]
    Path("p.json").write_text(json.dumps([{"Task": {"Text": text}, "prompt": "f"} for text in ("c", own)]))
    settings = {"columns.prompt": "task.text", "prompts.system": "s", "prompts.suffix": "x", "eval.prompts": 0}
    prompts = make_trainer(data="p.json", **settings).experiment.prompts
    assert [[m["content"] for m in prompt.messages] for prompt in prompts] == [["s", "c\nx"], ["e", "d\nx"]]
