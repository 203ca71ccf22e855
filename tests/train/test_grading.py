import re
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, product
from pathlib import Path
from statistics import fmean

import pytest
import torch
from tiny_models import make_model, make_rollouts, own_token_logprobs, read_jsonl

from opdkern.methods import ExactOPD
from opdkern.methods.informativeness import informativeness, within_prompts
from opdkern.methods.policy import PolicyLoss
from opdkern.methods.reward import GRPO, Rewarded
from opdkern.rollout import Rollout
from opdkern.tasks.functions import FunctionGrader
from opdkern.tasks.graders import ExactGrader, MathGrader
from opdkern.tasks.prompts import Prompt
from opdkern.tasks.scores import average, difference, pass_at, pass_curve
from opdkern.train import train
from opdkern.train.update import accumulate

FUNCTIONS = """
def ours(response, answer, level): return response == answer * level
def verl(data_source, solution_str, ground_truth, extra_info=None): return {"score": solution_str == ground_truth * 2}
def trl(completions, answer, **columns): return [c[0]["content"] == a * 2 for c, a in zip(completions, answer)]
def signed(response): return -1
def needy(response, tests): return 1
def starts_with_x(response): return response.startswith("x")
"""


def row(answer, **fields):
    return Prompt([{"role": "user", "content": "?"}], "p, line 1", fields={"answer": answer, **fields}, answer=answer)


@pytest.fixture
def functions(tmp_path):
    (path := tmp_path / "graders.py").write_text(FUNCTIONS)
    return path


def test_pass_at_k_is_the_share_of_subsets_with_a_right_answer():
    for grades in product([0.0, 1.0], repeat=6):
        for k in range(1, 7):
            assert pass_at(k, grades) == pytest.approx(fmean(map(any, combinations(grades, k))), abs=1e-12)
    assert pass_at(1024, [1.0] + [0.0] * 4095) == pytest.approx(0.25)


def test_errors_are_over_problems_and_a_difference_is_paired():
    grades = [[1, 1, 1], [0, 0, 0], [0.5], []]
    assert average(grades) == pytest.approx((0.5, 0.5 / 3**0.5))
    assert {k: estimate.value for k, estimate in pass_curve(grades).items()} == pytest.approx(
        {1: 1 / 3, 2: 0.5, 3: 0.5}
    )
    assert difference([[1, 1], [1, 0]], [[1, 0], [0, 0]]) == (0.5, 0)


def test_informativeness_within_prompts_is_blind_to_their_difficulty():
    means, grades, prompts = [5, 5, 6, 0, 1, 1], [1, 1, 0, 1, 0, 0], "aaabbb"
    assert informativeness(means, grades).value > 0
    assert within_prompts(means, grades, prompts) == (-1, 0)


@pytest.mark.parametrize(
    ("answer", "response", "grade"),
    [
        ("9 * 2 = <<9*2=18>>18\n#### 1,800", "She makes $1800 a day.", 1),
        ("9 * 2 = 18\n#### 18", "It is 9.", 0),
        (r"So $x = \boxed{\frac{1}{2}}$, as $2x = 1$.", r"\boxed{0.5}", 1),
        (r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(3, \pi/2)}", 1),
        ("4.5e33", r"\boxed{4.5 \times 10^{33}}", 1),
        ("2e-1", r"\boxed{0.2}", 0),
        ("1 000", "1000", 1),
        (27.0, r"\boxed{27}", 1),
        (0, "0", 1),
        ("7", r"<think>\boxed{7}</think> It is 8.", 0),
        ("7", r"<think>perhaps \boxed{7}", 0),
    ],
)
def test_maths(answer, response, grade):
    pytest.importorskip("math_verify")
    assert MathGrader()(row(answer), response) == grade


def test_a_response_that_was_cut_off_needs_a_marked_answer():
    pytest.importorskip("math_verify")
    responses = ["She has 20 hens, and", r"It is \boxed{20}. To check"]
    assert [MathGrader()(row("20"), response, stopped=False) for response in responses] == [0, 1]


def test_maths_outside_the_main_thread():
    pytest.importorskip("math_verify")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(MathGrader(), row("3"), "3").result() == 1


@pytest.mark.parametrize(
    ("answer", "response", "grade"),
    [
        ("São Paulo", " sa\u0303o  paulo.\n", 1),
        (["NYC", "New York"], "I think <answer>new york</answer>", 1),
        ("{a}", r"\boxed{b}, no: \boxed{{a}}", 1),
        (4.0, "#### Working\n2 + 2\n#### 4", 1),
        ("Paris", "Not Paris", 0),
        ("Paris", "", 0),
    ],
)
def test_exact_match(answer, response, grade):
    assert ExactGrader()(row(answer), response) == grade


def test_an_unmarked_worked_solution_is_pointed_out(caplog):
    ExactGrader().check([row("First add them up. " * 20)])
    assert "the first at p, line 1, read like worked solutions" in caplog.text


@pytest.mark.parametrize("name", ["ours", "verl", "trl"])
def test_a_users_function_in_each_form(functions, name):
    grader, prompt = FunctionGrader(f"{functions}:{name}"), row("a", level=2)
    grader.check([prompt])
    assert [grader(prompt, response) for response in ("aa", "a")] == [1, 0]


def test_a_grade_out_of_range_is_refused(functions):
    with pytest.raises(ValueError, match=r"p, line 1: .*must give a grade from 0 to 1, or None; got -1"):
        FunctionGrader(f"{functions}:signed")(row("a"), "a")


@pytest.mark.parametrize(
    ("grader", "message"),
    [
        ({"kind": "exact"}, "prompts.txt, line 1: the grader needs an answer"),
        ({"kind": "function", "function": "graders.py:needy"}, "is missing a required argument: 'tests'"),
        ({"kind": "function", "function": "graders.py:absent"}, "has no attribute 'absent'"),
        ({"kind": "function", "function": "graders.py"}, "must be FILE.py:NAME or MODULE:NAME"),
    ],
)
def test_a_grader_that_cannot_work_is_refused_before_any_model_loads(
    make_trainer, functions, no_weights, grader, message
):
    with pytest.raises(ValueError, match=re.escape(message)):
        make_trainer(grader=grader)


def test_the_mixed_gradient_is_distillations_plus_the_weighted_policy_gradient():
    student, distillation, shapes = make_model(), ExactOPD(make_model(seed=1)), make_rollouts()
    prompts = [shapes[index].prompt for index in (0, 0, 0, 1, 1)]
    grades, advantages = [1.0, 0.0, None, 1.0, None], [0.5, -0.5, 0, 0, 0]
    rollouts = [Rollout(p, r.response, notes=r.notes, grade=g) for p, r, g in zip(prompts, shapes, grades, strict=True)]
    method = Rewarded(distillation, GRPO(PolicyLoss(1.0, 0.2, 3.0, 0.0, 0.0), normalize_std=False), weight=3.0)

    def gradient():
        flat = torch.cat([parameter.grad.flatten() for parameter in student.module.parameters()])
        student.module.zero_grad()
        return flat

    accumulate(student, method, method.annotate(rollouts), 20, traces=(traces := []))
    mixed = gradient()
    accumulate(student, distillation, rollouts, 20)
    gain = sum(a * own_token_logprobs(student.module, r).sum() for a, r in zip(advantages, rollouts, strict=True))
    (-3 * gain / sum(len(rollout.response) for rollout in rollouts)).backward()
    assert (mixed - (expected := gradient())).norm() < 1e-4 * expected.norm()
    assert [trace.rollout.grade for trace in traces] == grades
    assert all("raw_advantages" in trace.values for trace in traces)


@pytest.mark.parametrize(
    ("settings", "learns"),
    [
        ({"method": "grpo", "teacher": None, "policy.kl_coef": 0.01}, True),
        ({"reward.weight": 30, "loss.kind": "sampled"}, True),
        ({}, False),
    ],
    ids=["alone", "mixed", "only watched"],
)
def test_reward_teaches_what_the_teacher_does_not(recipe, functions, settings, learns):
    grader = {"kind": "function", "function": f"{functions}:starts_with_x"}
    sizes = {"steps": 15, "batch_size": 4, "samples_per_prompt": 32, "sampling.max_tokens": 2, "eval.samples": 8}
    folder = train(recipe, grader=grader, **sizes, **settings).folder
    first, *_, last = read_jsonl(Path(folder, "metrics.jsonl"))
    assert first["eval/accuracy"] < 0.2
    assert (last["eval/accuracy"] > 0.6, last["reward"] > 0.6) == (learns, learns)
