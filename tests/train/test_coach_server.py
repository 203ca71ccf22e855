import threading
from contextlib import closing
from pathlib import Path

import pytest
from coach_fixtures import MockServer, completion
from tiny_models import read_jsonl

from opdkern.cli import main
from opdkern.rollout.chat import CUT_OFF, Reply
from opdkern.rollout.chat_cache import CachedChat
from opdkern.train import load_recipe
from opdkern.train.experiments.coach_clients import check_client, open_client

pytest.importorskip("openai")
KEY = "sk-made-up-for-this-test"
QUESTION = [{"role": "user", "content": "hello"}]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with MockServer() as server:
        yield server
        server.shutdown()


def connect(server, **coach):
    return closing(open_client(load_recipe("coach", data="d", coach={"url": server.url, "model": "m", **coach})))


def ask(server, **coach):
    with connect(server, **coach) as client:
        return client.submit([QUESTION])[0].result()


def test_the_request_and_that_openais_key_goes_to_no_other_server(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert ask(server, max_tokens=9, request_options={"top_k": 20}) == Reply("fine")
    fields = {"model": "m", "messages": QUESTION, "temperature": 0.7, "max_tokens": 9, "top_k": 20}
    assert server.received == [{"path": "/v1/chat/completions", "key": "Bearer none", **fields}]


@pytest.mark.parametrize("status", [429, 500])
def test_errors_are_retried_up_to_the_limit(server, status):
    failure = (status, {"error": {"message": "busy"}})
    server.script = lambda _: failure if len(server.received) < 6 else (200, completion("late"))
    assert ask(server, retries=2) == Reply.failure(f"HTTP {status}: busy")
    assert len(server.received) == 3
    assert ask(server, retries=2) == Reply("late")


def test_a_timeout_is_retried_and_then_reported(server):
    release = threading.Event()
    server.script = lambda _: release.wait(30)
    try:
        assert ask(server, timeout=0.2, retries=0) == Reply.failure("no reply within coach.timeout")
        server.script = lambda _: (200, completion("second")) if len(server.received) > 2 else release.wait(30)
        assert ask(server, timeout=0.5, retries=5) == Reply("second")
    finally:
        release.set()


@pytest.mark.parametrize(
    ("status", "answer", "reply"),
    [
        (200, completion(None, refusal="I cannot."), Reply(problem="the model refused")),
        (200, completion("", "content_filter"), Reply(problem="the model refused")),
        (400, {"error": {"message": "against policy"}}, Reply.failure("HTTP 400: against policy")),
        (200, completion(None), Reply("")),
        (200, completion("half", "length"), Reply("half", CUT_OFF)),
        (200, completion("a\ud83d"), Reply("a?")),
    ],
)
def test_refusals_and_empty_or_cut_off_replies_are_not_retried(server, status, answer, reply):
    server.script = lambda _: (status, answer)
    assert (ask(server), len(server.received)) == (reply, 1)


@pytest.mark.parametrize("answer", [{"choices": []}, {}, "<html>", "", '{"choices": [{"mess', completion([1])])
def test_an_answer_of_another_shape(server, answer):
    server.script = lambda _: (200, answer)
    assert "not a chat completion" in ask(server, retries=0).problem


def test_requests_overlap_up_to_the_limit_and_equal_ones_are_sent_once(server):
    arrived, release = threading.Barrier(4), threading.Event()

    def script(body):
        if not release.is_set():
            arrived.wait(30)
            release.wait(30)
        return 200, completion(body["messages"][0]["content"])

    server.script = script
    with connect(server, concurrency=3) as client:
        chat = CachedChat(client, "m", {})
        futures = [f for _ in range(2) for f in chat.submit([[{"role": "user", "content": c}] for c in "abcdefa"])]
        arrived.wait(30)
        running = {future for future in futures if future.running()}
        release.set()
        assert "".join(future.result().text for future in futures) == "abcdefa" * 2
    assert (len(running), len(server.received)) == (3, 6)


def test_a_server_that_is_down_is_named_before_any_model_loads(server, make_trainer, no_weights):
    server.script = lambda _: 1 / 0  # the handler dies, and the connection is dropped
    with pytest.raises(ValueError, match="failed a first request: cannot connect"):
        make_trainer(method="coach", coach={"url": server.url, "model": "m", "retries": 0})


def test_a_request_that_failed_is_not_kept(server, tmp_path):
    server.script = lambda _: (500, {})
    with connect(server, retries=0) as client:
        chat = CachedChat(client, "m", {})
        chat.keep_in(tmp_path / "replies.jsonl")
        assert not chat.submit([QUESTION])[0].result().answered
    assert read_jsonl(tmp_path / "replies.jsonl") == []


@pytest.mark.parametrize(("status", "exit_status"), [(200, 0), (401, 2), (400, 2)])
def test_a_run_sends_the_key_and_shows_it_nowhere(server, recipe, monkeypatch, capsys, caplog, status, exit_status):
    monkeypatch.setenv("COACH_KEY", KEY + "\n")
    answer = completion("<score>4</score><experience>ok</experience>")
    server.script = lambda _: (status, answer if status == 200 else {"error": {"message": f"bad key {KEY}"}})
    flags = f"--method coach --coach.url {server.url} --coach.model m --coach.key_variable COACH_KEY --steps 1"
    assert main(["train", str(recipe), *flags.split()]) == exit_status
    assert {request["key"] for request in server.received} == {f"Bearer {KEY}"}
    printed = "".join(capsys.readouterr()) + caplog.text
    assert ("Coach's score out of 10: 4.00" if status == 200 else f"HTTP {status}") in printed
    assert KEY not in printed
    assert not any(KEY.encode() in path.read_bytes() for path in Path("runs").rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("coach", "message"),
    [
        ({"url": "localhost:8000"}, "must be openai or a base URL"),
        ({"url": "http://127.0.0.1:port/v1"}, "must be openai or a base URL"),
        ({"url": f"http://me:{KEY}@127.0.0.1/v1"}, "with no key"),
        ({"url": f"http://127.0.0.1/v1?key={KEY}"}, "with no key"),
        ({"url": "http://127.0.0.1/v1", "key_variable": KEY}, "not the key itself"),
        ({"url": "http://127.0.0.1/v1", "request_options": {"stream": True}}, "cannot set stream"),
        ({"url": "openai"}, "set OPENAI_API_KEY in the environment"),
    ],
)
def test_bad_server_settings_are_refused_without_a_request(monkeypatch, coach, message):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with pytest.raises(ValueError, match=message) as error:
        check_client(load_recipe("coach", data="d", coach={"model": "m", **coach}), None)
    assert KEY not in str(error.value)
