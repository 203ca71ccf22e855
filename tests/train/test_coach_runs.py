import json
import re
from pathlib import Path

import pytest
import torch
from coach_fixtures import ScriptedCoach, X, advisable_module, block
from tiny_models import make_tokenizer, own_logprobs, read_jsonl, save

from opdkern.cli import main
from opdkern.methods.coach import CoachError
from opdkern.rollout import Rollout
from opdkern.rollout.chat import Reply
from opdkern.tasks.guidance import rubrics_of
from opdkern.tasks.prompts import read_prompts
from opdkern.train import load_recipe
from opdkern.train.experiments import coach_clients
from opdkern.train.experiments.coach_files import load_context, load_reviewer


def likes_x(request):
    return f"<score>{9 if block(request, 'response') == 'xx' else 2}</score><experience>x</experience>"


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return save(tmp_path_factory.mktemp("advisable"), advisable_module(), make_tokenizer(chat=True))


@pytest.fixture
def coached(make_trainer, student, monkeypatch):
    """Makes a trainer whose coach follows `script`. Its teacher reads the advice just before the prompt."""
    Path("teacher.txt").write_text("$context$prompt\n")

    def coached(script=likes_x, **overrides):
        if script:
            monkeypatch.setattr(coach_clients, "open_client", lambda *_: ScriptedCoach(script))
        kind = overrides.get("feedback.kind")
        settings = {"method": "coach", "student": student, "teacher": None, "optimizer.lr": 0.002}
        settings |= {} if kind == "score" else {"templates.teacher": "teacher.txt"}
        settings |= {} if kind == "context" else {"coach.max_tokens": 8}
        return make_trainer(**settings | overrides)

    return coached


def chance_of_x(trainer, model=None, advice=""):
    """On held-out prompts, as the first token of the answer."""
    experiment, chances = trainer.experiment, []
    for prompt in experiment.held_out:
        ids = experiment.vocabulary.encoder([{"role": "user", "content": advice + prompt.messages[0]["content"]}])
        rollout = Rollout(prompt, (X,), teacher_prompt=ids).for_teacher()
        chances.append(own_logprobs((model or trainer.pair.student).module, rollout)[0, X].exp().item())
    return sum(chances) / len(chances)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.module.parameters()).detach().clone()


@pytest.mark.parametrize(("advice", "loss"), [("x", "reverse_kl"), ("y", "reverse_kl"), ("x", "sampled")])
def test_advice_moves_the_teacher_and_the_policy_acquires_the_change(coached, advice, loss):
    script = f"<score>5</score><experience>{advice}</experience>"
    trainer = coached(lambda _: script, steps=10, **{"loss.kind": loss})
    goal, teacher = float(advice == "x"), trainer.experiment.teacher
    assert chance_of_x(trainer) == chance_of_x(trainer, teacher) == pytest.approx(0.5, abs=0.1)
    assert chance_of_x(trainer, teacher, advice) == pytest.approx(goal, abs=0.1)

    result = trainer.run()
    assert chance_of_x(trainer) == pytest.approx(goal, abs=0.1)
    assert chance_of_x(trainer, teacher) == pytest.approx(0.5, abs=0.1)
    assert result.evaluations[10].metrics["eval/kl"] < result.evaluations[0].metrics["eval/kl"] / 5
    rows = read_jsonl(result.folder / "advice.jsonl")
    assert (len(rows), {(row["advice"], row["score"]) for row in rows}) == (160, {(advice, 5)})


def test_empty_advice_changes_nothing(coached):
    trainer = coached(lambda _: "<score>5</score><experience> </experience>", **{"coach.max_failures": 1})
    before = weights(trainer.pair.student)
    result = trainer.run()
    assert torch.equal(weights(trainer.pair.student), before)
    assert [row["feedback/dropped"] for row in read_jsonl(result.folder / "metrics.jsonl")[1:]] == [16, 16]


def test_only_the_responses_without_advice_are_dropped(coached):
    def script(request):
        return Reply(problem="the model refused") if block(request, "prompt").startswith("cc") else likes_x(request)

    trainer = coached(script, batch_size=64, **{"eval.prompts": 0})
    trainer.experiment.start(trainer.folder)
    kept = trainer.experiment.method.annotate(trainer.experiment.sample(1, 0))
    assert (len(kept), trainer.experiment.finish_step(1)["feedback/dropped"]) == (60, 4)
    dropped = {
        (r["prompt"][:2], r["dropped"]) for r in read_jsonl(trainer.folder.path / "advice.jsonl") if r["dropped"]
    }
    assert dropped == {("cc", "the model refused")}


def test_a_coach_that_starts_to_fail_stops_the_run_with_the_cause_and_keeps_the_weights(coached):
    trainer = coached(steps=9, **{"eval.prompts": 0})
    client = trainer.experiment.feedback.chat.client
    client.script = lambda request: likes_x(request) if len(client.requests) <= 16 else Reply.failure("HTTP 500: down")
    with pytest.raises(CoachError, match=r"replies were unusable: HTTP 500: down"):
        trainer.run()
    assert client.closed
    assert (trainer.folder.path / "model").is_dir()


@pytest.mark.parametrize("name", ["student", "teacher"])
def test_a_local_coach_that_ignores_the_format_is_a_message(recipe, student, folders, capsys, name):
    Path("ask.txt").write_text("$response<score><experience>")
    flags = f"--method coach --student {student} --teacher null --coach.max_tokens 4 --coach.temperature 0"
    flags += " --templates.advice ask.txt --templates.score ask.txt"
    flags += f" --coach.model {folders['teacher']}" if name == "teacher" else ""
    assert main(["train", str(recipe), *flags.split()]) == 1
    assert "nothing usable in <experience> tags" in capsys.readouterr().err
    assert read_jsonl(Path("runs/tiny/replies.jsonl"))


@pytest.mark.parametrize("kl_coef", [0, 0.01])
def test_grpo_raises_the_score(coached, kl_coef):
    settings = {"feedback.kind": "score", "policy.kl_coef": kl_coef}
    trainer = coached(steps=8, batch_size=4, samples_per_prompt=8, **settings)
    result = trainer.run()
    assert chance_of_x(trainer) > 0.85
    assert result.evaluations[8].metrics["eval/score"] > result.evaluations[0].metrics["eval/score"]
    assert ("ref_kl" in read_jsonl(result.folder / "metrics.jsonl")[1]) == bool(kl_coef)


@pytest.mark.parametrize(
    ("kind", "reply", "shown"),
    [
        ("critique", "too long <score>3</score>", "too long (score)3(/score)"),
        ("category", "<category>Brevity</category>", "Say what is needed once, and stop."),
        ("rubrics", None, "- be kind"),
        ("context", None, "- one\n- two"),
    ],
)
def test_what_each_variant_shows_the_teacher(coached, kind, reply, shown):
    Path("p.jsonl").write_text(json.dumps({"prompt": "cd", "rubrics": ["be kind"], "context": ["one", "two"]}))
    settings = {"feedback.kind": kind, "eval.prompts": 0} | ({} if reply else {"coach.max_tokens": 2048})
    trainer = coached(lambda _: reply or pytest.fail("the coach was asked"), data="p.jsonl", batch_size=1, **settings)
    experiment = trainer.experiment
    experiment.start(trainer.folder)
    (rollout,) = experiment.method.annotate(experiment.sample(1, 0))
    encode = experiment.vocabulary.encoder
    assert rollout.teacher_prompt == encode([{"role": "user", "content": shown + "cd"}])
    assert rollout.prompt.ids == encode([{"role": "user", "content": "cd"}])


def test_a_fixed_context_moves_into_the_weights(coached):
    Path("context.txt").write_text("x\n")
    trainer = coached(None, steps=10, **{"feedback.kind": "context", "feedback.context": "context.txt"})
    trainer.run()
    assert chance_of_x(trainer) > 0.9


def test_a_refreshed_teacher_follows_the_student_and_general_prompts_keep_the_first(coached):
    Path("general.txt").write_text("gg\nhh\nii")
    trainer = coached(**{"feedback.refresh_every": 2, "general.data": "general.txt"}, steps=9)
    experiment, initial = trainer.experiment, weights(trainer.pair.student)
    experiment.start(trainer.folder)
    trainer.step(1)
    assert torch.equal(weights(experiment.teacher), initial)
    trainer.step(2)
    refreshed = weights(trainer.pair.student)
    trainer.step(3)
    assert not torch.equal(refreshed, initial)
    assert torch.equal(weights(experiment.method.advised.teacher), refreshed)
    assert torch.equal(weights(experiment.method.general.teacher), initial)
    rollouts = experiment.method.annotate(experiment.sample(4, 0))
    assert [rollout.teacher_prompt is None for rollout in rollouts] == [False] * 16 + [True] * 4
    assert all(len(block(request, "prompt")) == 3 for request in experiment.feedback.chat.client.requests)


def test_the_coach_is_asked_before_sampling_ends(coached):
    trainer, events = coached(lambda r: events.append("review") or likes_x(r), **{"sampling.batch_size": 8}), []
    experiment = trainer.experiment
    sample = experiment.sampler.sample
    experiment.sampler = type("Spy", (), {"sample": lambda _, *args: events.append("sample") or sample(*args)})()
    experiment.start(trainer.folder)
    experiment.sample(1, 0)
    assert events == (["sample"] + ["review"] * 8) * 2


def test_a_repeated_run_pays_only_for_a_torn_reply(coached):
    first = coached()
    replies = first.run().folder / "replies.jsonl"
    lines = replies.read_text().splitlines()
    replies.write_bytes(replies.read_bytes()[:-20])
    second = coached(**{"coach.replies": first.folder.path})
    second.run()
    assert len(second.experiment.feedback.chat.client.requests) == 1
    assert torch.equal(weights(second.pair.student), weights(first.pair.student))
    assert (second.folder.path / "replies.jsonl").read_text().splitlines() == lines

    other = coached(**{"coach.replies": replies, "coach.temperature": 1})
    other.run()
    assert len(other.experiment.feedback.chat.client.requests) == len(lines)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy.kl_coef": 1}, "policy.kl_coef is 1.0, but it has no effect when feedback.kind is experience"),
        ({"feedback.kind": "score"}, "set samples_per_prompt to 2 or more"),
        ({"feedback.kind": "score", "loss.top_k": 4}, "no effect when feedback.kind is score"),
        ({"feedback.kind": "context"}, "has no 'context', and feedback.context is not set"),
        ({"feedback.kind": "context", "feedback.context": "long.json"}, "it is too long for the models"),
        ({"feedback.kind": "context", "coach.model": "m"}, "no effect when feedback.kind is context"),
        ({"feedback.refresh_every": 2, "teacher": "t"}, "teacher must be null"),
        ({"general.ratio": 1}, "no effect when general.data is not set"),
        ({"coach.timeout": 5}, "no effect when coach.url is not set"),
        ({"coach.url": "http://127.0.0.1/v1"}, "coach.model is required with coach.url"),
        ({"coach.model": "./nowhere"}, "coach.model './nowhere' cannot be loaded"),
        ({"coach.max_tokens": 2048}, "leaves no room for a request"),
        ({"coach.template_options": {"think": 1}}, "coach.template_options has 'think'"),
        ({"coach.replies": "."}, "replies.jsonl is not a file"),
        ({"coach.replies": "prompts.txt"}, "is not a run's replies.jsonl"),
        ({"coach.examples": "prompts.txt"}, "line 1: an example for coach.examples needs 'response'"),
        ({"templates.teacher": "prompts.txt"}, "it must contain $context"),
        ({"templates.advice": "teacher.txt"}, "$context is not one of $response, $prompt, $rubrics"),
        ({"data": "bad.jsonl"}, "bad.jsonl, line 1: a rubric must be text"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(coached, no_weights, settings, message):
    Path("long.json").write_text(json.dumps([{"role": "system", "content": "c" * 2048}]))
    Path("bad.jsonl").write_text(json.dumps({"prompt": "c", "rubrics": [{"title": "t"}]}))
    with pytest.raises(ValueError, match=re.escape(message)):
        coached(**settings)


def test_the_shipped_recipes():
    assert load_recipe("coach", data="mine.parquet").loss.top_k == 256
    assert load_context(load_recipe("context-demo"))[0]["role"] == "system"
    demo = load_recipe("coach-demo")
    assert all(rubrics_of(row) for file in (demo.data, demo.eval.data) for row in read_prompts(file))
    for wanted in ("experience", "category", "critique", "score", "rubrics"):
        reviewer = load_reviewer(demo, wanted)
        answers = [turn["content"] for turn in reviewer.request([]) if turn["role"] == "assistant"]
        assert [reviewer.read(Reply(answer)).problem for answer in answers] == [None, None]
