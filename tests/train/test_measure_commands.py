import json
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers
from coach_fixtures import ScriptedCoach, block
from tiny_models import TOKENS, make_module, make_tokenizer, own_logprobs, read_jsonl, save

from opdkern.cli import main
from opdkern.train import train
from opdkern.train.experiments import coach_clients
from opdkern.train.measure import Probe, open_benchmark, probe

SMALL = ["--sampling.max_tokens", "6", "--precision", "fp32"]


@pytest.fixture
def files(recipe):
    """70 problems, which is more than training would hold out, and a grader that likes a k."""
    Path("test.csv").write_text("Question;Answer\n" + "".join(f"{'cdef'[n % 4] * 3};ok\n" for n in range(70)))
    Path("k.py").write_text("def grade(response): return 'k' in response")
    return {"kind": "function", "function": "k.py:grade"}


def test_models_side_by_side_on_all_of_a_file(files, folders, capsys):
    models = [folders["student"], folders["teacher"]]
    flags = "--data test.csv --grader.kind function --grader.function k.py:grade --eval.samples 5 --output out"
    assert main(["eval", "--models", *models, *flags.split(), *SMALL]) == 0
    results, samples = read_jsonl(Path("out/results.jsonl")), read_jsonl(Path("out/samples.jsonl"))
    for model, result in zip(models, results, strict=True):
        right = ["k" in sample["response"] for sample in samples if sample["model"] == model]
        problems = [right[start : start + 5] for start in range(0, 350, 5)]
        assert (result["problems"], result["eval/accuracy"]) == (70, pytest.approx(fmean(right)))
        for k in (1, 2, 4, 5):
            counted = fmean(any(subset) for problem in problems for subset in combinations(problem, k))
            assert result[f"eval/pass@{k}"] == pytest.approx(counted)
    assert 0 < results[0]["eval/accuracy"] < 0.5 < results[1]["eval/accuracy"]
    assert f"{results[1]['eval/accuracy'] - results[0]['eval/accuracy']:+.1%} +/- " in capsys.readouterr().out
    assert main(["eval", "--models", *models, *flags.split(), *SMALL]) == 2
    assert read_jsonl(Path("out/results.jsonl")) == results


def test_eval_repeats_the_evaluations_of_a_run(recipe, files, folders):
    result = train(recipe, student=folders["base"], grader=files, eval={"samples": 4, "temperature": 0.8})
    benchmark = open_benchmark(result.folder / "config.yaml", [folders["base"], result.folder / "model"])
    for score, during in zip(benchmark.run(), result.evaluations.values(), strict=True):
        assert score.evaluation.samples == during.samples
        assert score.evaluation.metrics.items() <= during.metrics.items()
    assert "eval/informativeness_se" in result.evaluations[0].metrics


def test_several_recipes_end_with_their_mean(files, folders, capsys):
    Path("never.jsonl").write_text('{"problem": "cde", "answer": "no"}')
    Path("a.yaml").write_text("eval: {data: test.csv, temperature: 0}\ngrader: {kind: exact}")
    Path("b.yaml").write_text("extends: a.yaml\neval: {data: never.jsonl}")
    assert main(["eval", "a.yaml", "b.yaml", "--models", folders["teacher"], *SMALL]) == 0
    assert capsys.readouterr().out.split()[-5:] == ["100.0%", "+/-", "0.0%", "0.0%", "50.0%"]


def test_a_coach_recipe_is_measured_by_rubric_scores(recipe, folders, monkeypatch):
    rows = [{"prompt": "cde", "rubrics": text} for text in ("10", "4", "no score")]
    Path("rubrics.json").write_text(json.dumps(rows))
    Path("c.yaml").write_text(
        json.dumps({"method": "coach", "student": folders["student"], "coach.max_tokens": 8, "sampling.max_tokens": 4})
    )
    coach = ScriptedCoach(lambda request: f"<score>{block(request, 'rubrics')}</score>")
    monkeypatch.setattr(coach_clients, "open_client", lambda *_: coach)
    assert main(["eval", "c.yaml", "--data", "rubrics.json", "--output", "out"]) == 0
    (result,) = read_jsonl(Path("out/results.jsonl"))
    measured = [result[f"eval/{name}"] for name in ("score", "score_se", "pass@1", "ungraded")]
    assert (measured, coach.closed) == (pytest.approx([7, 3, 0.5, 1]), True)


def test_success_in_an_environment(recipe, folders, monkeypatch):
    Path("echo_game.py").write_text(
        "from align_fixtures import Corridor, Observation\n"
        "class Echo(Corridor):\n"
        "    def step(self, action): return Observation('', done=True, score=float('left' in self.task))\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    flags = "--environment.name echo_game:Echo --environment.workers 1 --eval.samples 2 --output out"
    assert main(["eval", "--models", folders["student"], *flags.split(), *SMALL]) == 0
    (result,) = read_jsonl(Path("out/results.jsonl"))
    assert [result[f"eval/{name}"] for name in ("accuracy", "pass@2", "success/left")] == [0.5, 0.5, 1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("eval tiny.yaml", "grader.kind is required"),
        ("eval math500", "there is no model to measure"),
        ("eval --models m", "there is nothing to answer"),
        ("eval --model m", "did you mean --models?"),
        ("eval tiny.yaml --steps 3", "steps has no effect on this command"),
        ("eval tiny.yaml --coach.model m", "coach.model has no effect unless grader.kind is judge"),
        ("eval align-demo --data test.csv", "data has no effect in an environment"),
        ("eval --models m --data test.csv --grader.kind judge", "the judge needs a model"),
        ("eval tiny.yaml --grader.kind exact", "prompts.txt, line 1: the grader needs an answer"),
        ("eval tiny.yaml --data openai/gsm8k --grader.kind exact", "write hf:openai/gsm8k:SPLIT"),
        ("eval tiny.yaml --data test.csv --grader.kind exact --models ./nowhere", "'./nowhere' cannot be loaded"),
        ("probe --student m --data test.csv", "there is no teacher to try"),
        ("probe tiny.yaml --teachers ./nowhere", "teacher './nowhere' cannot be loaded"),
    ],
)
def test_bad_input_is_a_message_before_any_model_loads(files, no_weights, capsys, command, message):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err


def test_probe_ranks_by_what_the_models_own_logits_give(recipe, files, folders, monkeypatch):
    drawn, answer = [], probe.answer
    monkeypatch.setattr(probe, "answer", lambda *arguments: drawn.append(answer(*arguments)) or drawn[-1])
    teachers = [folders["student"], folders["teacher"]]
    Path("k.py").write_text("def grade(response): return response.startswith('o')")
    findings = Probe(recipe, teachers, grader=files, data="test.csv", device="cpu", **{"sampling.max_tokens": 2}).run()
    (rollouts,), (best, itself) = drawn, findings.candidates
    assert (best.teacher, itself.kl, itself.informativeness.value) == pytest.approx((teachers[1], 0, 0), abs=1e-5)

    with torch.no_grad():
        modules = map(transformers.AutoModelForCausalLM.from_pretrained, teachers)
        p, q = ([own_logprobs(module, rollout) for rollout in rollouts] for module in modules)
    means = {True: [], False: []}
    for rollout, ours, theirs in zip(rollouts, p, q, strict=True):
        advantages = (theirs - ours)[range(len(rollout.response)), rollout.response]
        means[rollout.response[0] == TOKENS.index("o")].append(advantages.mean().item())
    p, q = torch.cat(p), torch.cat(q)
    assert best.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), 1e-4)
    assert best.informativeness.value == pytest.approx(fmean(means[True]) - fmean(means[False]), 1e-4)
    assert findings.lead == pytest.approx(best.informativeness, 1e-4)


def test_a_bf16_student_can_be_scored_after_it_has_sampled(recipe, folders):
    findings = Probe(recipe, [folders["student"], folders["teacher"]], precision="bf16", device="cpu").run()
    itself, other = findings.candidates
    assert itself.kl == pytest.approx(0, abs=1e-6)
    assert other.kl > 0.1


def test_probe_catches_other_tokenizers_and_stop_tokens(recipe, folders, capsys):
    other = save(Path("other"), make_module(), make_tokenizer(chat=True, tokens=[*TOKENS[:4], *reversed(TOKENS[4:])]))
    flags = ["--student", folders["base"], "--eval.samples", "1", "--output", "out"]
    assert main(["probe", str(recipe), *flags, "--teachers", other, folders["teacher"]]) == 0
    printed = capsys.readouterr().out
    assert "other cannot teach it: student and teacher have different tokenizers" in printed
    assert "stops with <end> and the student with <eos>" in printed
    assert "Ranked by KL alone" in printed
    trained = train(recipe, student=folders["base"], steps=1).evaluations[0]
    assert read_jsonl(Path("out/results.jsonl"))[0]["kl"] == pytest.approx(trained.metrics["eval/kl"], 1e-5)
    assert main(["probe", str(recipe), "--teachers", other]) == 2
