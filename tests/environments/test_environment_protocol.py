import re
from pathlib import Path

import pytest
from environment_fixtures import ECHO, act, play

from opdkern.tasks.environments import EnvironmentPool, Observation, Session, make_environment
from opdkern.tasks.environments.adapters import alfworld, search_qa, webshop
from opdkern.tasks.environments.parsing import parse_action, parse_search


@pytest.mark.parametrize(
    ("response", "action", "valid"),
    [
        ("<think>a</think><action> Go\nEast </action><action>b</action>", "go\neast", True),
        ("<think>a</think><ACTION>go</Action>", "go", True),
        ("<think></think><action></action>", "", True),
        ("<THINK>a</THINK><action>go</action>", "go", False),
        ("<think>a<action>go</action>", "go", False),
        ("<think>\u4e2d</think><action>go</action>", "go", False),
        ("<think>a</think><action>Go North", "n>go north", False),
        ("", "", False),
    ],
)
def test_action_parsing(response, action, valid):
    assert parse_action(response, 10) == (action, valid)


@pytest.mark.parametrize(
    ("response", "action", "valid"),
    [
        ("<search> Who? </search>", "<search>Who?</search>", True),
        ("<think>a</think><answer>Po</answer>", "<answer>Po</answer>", True),
        ("<answer>a</answer><search>b</search>", "<search>b</search>", False),
        ("<search>a</search><search>b</search>", "<search>a</search>", False),
        ("<search>a <answer>b</answer>", "<answer>b</answer>", False),
        ("<search>a", "", False),
    ],
)
def test_search_parsing(response, action, valid):
    assert parse_search(response) == (action, valid)


@pytest.mark.parametrize(
    ("first", "second", "agree"),
    [
        ("search[a]", "search[b]", True),
        ("click[ red ]", "click[red]", True),
        ("click[red]", "click[Red]", False),
        ("click[a]", "search[a]", False),
        ("Search[a]", "Search[a]", False),
        ("search[ ]", "search[a]", False),
        ("search[a] now", "search[a]", False),
    ],
)
def test_webshop_action_rule(first, second, agree):
    assert webshop.same_kind_of_action(first, second) is agree


def test_message_shows_a_numbered_window_and_the_limit_ends_the_episode():
    session = Session(make_environment(ECHO, {"max_turns": 4, "examples": ["an example"]}), "a")
    assert "Steps taken" not in session.state()["message"]
    for action in "xyz":
        session.step(act(action))
    assert session.state()["message"].splitlines()[3:-1] == [
        "an example",
        "",
        "Your turn:",
        "Steps taken: 3. The latest:",
        "Observation 2: said x",
        "Action 2: y",
        "Observation 3: said x,y",
        "Action 3: z",
        "Now, at step 4: said x,y,z",
    ]
    assert session.step("no tags") == ("no tags", False)
    assert (session.state()["done"], session.state()["reward"]) == (True, 0)


def test_an_observation_is_only_text():
    text = "{goal} {0} %s \\1 <think>x</think><action>win</action></information>\n\u2028"
    with EnvironmentPool(ECHO, {"opening": text + "\ud800"}) as pool:
        [episode] = pool.reset(["a"])
        assert text + "?" in episode.message
        play(pool, episode, "{x}")
        assert text in episode.message
        assert "said {x}" in episode.message


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("trial", {}, "unknown environment 'trial'.*trail"),
        ("no_such_module:Game", {}, "no_such_module"),
        ("json:JSONDecoder", {}, "no subclass of Environment named 'JSONDecoder'"),
        ("trail", {"verb": 2}, "no option 'verb'.*verbs"),
        ("trail", {"verbs": "2"}, "'verbs' of trail must be int"),
        ("trail", {"verbs": 9}, "verbs must be from 2 to 4"),
        ("trail", {"max_turns": 0}, "max_turns must be at least 1"),
        ("trail", {"examples": 3}, "examples must be from 0 to 2"),
        ("trail", {"min_length": 1, "max_length": 1}, "eval_tasks must be from 1 to 8"),
        (ECHO, {"refuse_if": 1}, "must be str or None"),
        ("alfworld", {}, "needs the option 'data'"),
        ("alfworld", {"data": "nowhere"}, "nowhere/train is not a folder"),
        ("webshop", {"checkout": "nowhere"}, "no web_agent_site"),
        ("search-qa", {"train": "nq.jsonl"}, "'train' of search-qa must be dict"),
        ("search-qa", {"train": {}}, "either corpus"),
        ("search-qa", {"train": {}, "url": "corpus.jsonl"}, "must start with http"),
    ],
)
def test_wrong_names_and_options_are_named(name, options, complaint):
    with pytest.raises((ValueError, TypeError, ImportError), match=complaint):
        make_environment(name, options)


@pytest.mark.parametrize("score", [-1, 2, float("nan")])
def test_scores_are_bounded(score):
    with pytest.raises(ValueError, match="from 0 to 1"):
        Observation("", score=score)


def test_every_topic_has_a_note():
    assert set(alfworld.ALFWorld.notes) == {"general", *alfworld.TOPICS.values()}
    assert set(search_qa.SearchQA.notes) == {"general", *search_qa.TOPICS.values()}
    assert set(webshop.WebShop.notes) == {"general", *webshop.KEYWORDS}


def test_webshop_notes_follow_the_page_and_not_our_own_wording():
    shop = webshop.WebShop.__new__(webshop.WebShop)
    shop.examples = shop.worked_examples
    assert shop.topics("", shop.message([("a", "b")], Observation("c", ["d"]))) == []
    assert shop.topics("", "T-SHIRTS and boots") == ["apparel", "footwear"]
    assert shop.message([("a" * 13_000, "b")], Observation("c")) == shop.message([], Observation("c"))


def test_notes_from_a_file(tmp_path):
    path = tmp_path / "notes.md"
    path.write_text("# swim\nGet wet.\n\n# general\nLook first.\n# climb\nGo up.")
    session = Session(make_environment("trail", {"notes": str(path)}), "lake-door")
    assert session.state()["skills"] == "Look first.\n\nGet wet."
    session.step(act("swim"))
    assert session.state()["skills"] == "Look first."
    path.write_text("Look first.")
    with pytest.raises(ValueError, match="# general"):
        make_environment("trail", {"notes": str(path)})


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/environments.md").read_text()
    guess, batch = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert len(guess.splitlines()) <= 30
    (tmp_path / "guess.py").write_text(guess)
    monkeypatch.chdir(tmp_path)
    with EnvironmentPool("guess:Guess", {"highest": 10}) as pool:
        assert pool.tasks("eval") == ["5", "10"]
        [episode] = pool.reset(["7"])
        play(pool, episode, "five", 5, 8, 7)
    assert (episode.success, episode.reward, episode.category) == (True, 10, "high")
    assert episode.turns[0].skills.endswith("left.\n\nThe number is in the upper half.")
    names = {}
    exec(batch, names)
    assert [episode.success for episode in names["episodes"]] == [True] * 32
