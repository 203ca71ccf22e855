import pytest
import torch
from tiny_models import VOCAB, make_model, make_rollouts, own_logprobs
from torch.nn.utils import parameters_to_vector

from opdkern.methods import ExactOPD, SampledOPD
from opdkern.rollout import LocalTeacher
from opdkern.train import OptimizerConfig
from opdkern.train.update import Optimizer, accumulate


def take_gradient(module):
    gradient = parameters_to_vector(parameter.grad for parameter in module.parameters())
    module.zero_grad()
    return gradient


def plain_losses(kind, student, teacher, rollout):
    """Per-token losses at temperature 2 from each model's own logits."""
    p, q = own_logprobs(student.module, rollout, 2.0), own_logprobs(teacher.module, rollout, 2.0).detach()
    if kind == "exact":
        return (p.exp() * (p - q)).sum(-1)
    p, q = (side[range(len(side)), rollout.response] for side in (p, q))
    importance = (p.detach() - rollout.notes["sampler_logprobs"]).exp().clamp(max=2) if kind == "off-policy" else 1
    return importance * (p - q).detach() * (p - p.detach()).exp()


@pytest.mark.parametrize("kind", ["exact", "sampled", "off-policy"])
@pytest.mark.parametrize("reduction", ["token_mean", "sequence_mean"])
def test_any_split_gives_the_gradient_of_plain_pytorch(kind, reduction):
    student = make_model("qwen3", vocab_size=VOCAB + 8)
    teacher = make_model("gemma2", seed=1, vocab_size=VOCAB + 32, hidden_size=48)
    rollouts = make_rollouts()
    losses = [plain_losses(kind, student, teacher, rollout) for rollout in rollouts]
    expected = torch.cat(losses if reduction == "token_mean" else [loss.mean()[None] for loss in losses]).mean()
    expected.backward()
    expected_gradient = take_gradient(student.module)

    for budget in (1, 20, 1000):
        if kind == "exact":
            method = ExactOPD(teacher, temperature=2.0)
        else:
            drawn_at = 2.0 if kind == "sampled" else 1.0
            method = SampledOPD(LocalTeacher(teacher, budget), temperature=2.0, sampling_temperature=drawn_at)
        metrics = accumulate(student, method, method.annotate(rollouts), budget, reduction)
        assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
        assert (take_gradient(student.module) - expected_gradient).norm() < 1e-4 * expected_gradient.norm()
    assert all(parameter.grad is None for parameter in teacher.module.parameters())


def test_dropout_is_off_so_equal_models_agree():
    student, teacher = (make_model("gpt2", resid_pdrop=0.5) for _ in range(2))
    assert accumulate(student, ExactOPD(teacher), make_rollouts(), 100)["loss"] == pytest.approx(0, abs=1e-6)


def test_no_logits_are_made_and_the_teacher_runs_one_micro_batch_at_a_time():
    student, teacher, calls = make_model(), make_model(seed=1), []
    for name, model in (("student", student), ("teacher", teacher)):
        model.module.register_forward_hook(lambda *_: calls.append("logits"))
        model.module.base_model.register_forward_hook(lambda *_, name=name: calls.append(name))
    method = ExactOPD(teacher)
    accumulate(student, method, method.annotate(make_rollouts()), 1)
    assert calls == ["student", "teacher"] * 5


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_is_skipped_and_counted(value):
    layer = torch.nn.Linear(2, 2)
    optimizer, before = Optimizer(layer, OptimizerConfig(), steps=2), layer.weight.clone()
    (layer.weight.sum() * value).backward()
    optimizer.step(1)
    assert optimizer.skipped == 1
    assert torch.equal(layer.weight, before)
    layer.weight.sum().backward()
    optimizer.step(2)
    assert optimizer.skipped == 1
    assert (layer.weight < before).all()


@pytest.mark.parametrize(("limit", "norm"), [(1.0, 1.0), (50.0, 20.0), (None, 20.0)])
def test_clipping(limit, norm):
    layer = torch.nn.Linear(2, 2)
    optimizer = Optimizer(layer, OptimizerConfig(max_grad_norm=limit, betas=(0, 0)), steps=1)
    (layer.weight.sum() * 10).backward()
    assert optimizer.step(1)["grad_norm"] == pytest.approx(20)
    assert optimizer.adamw.state[layer.weight]["exp_avg"].norm().item() == pytest.approx(norm)


@pytest.mark.parametrize(("schedule", "rates"), [("constant", [2, 4, 4, 4, 4, 4]), ("linear", [2, 4, 4, 3, 2, 1])])
def test_schedules(schedule, rates):
    optimizer = Optimizer(torch.nn.Linear(2, 2), OptimizerConfig(lr=4, warmup_steps=2, schedule=schedule), steps=6)
    assert [optimizer.rate(step) for step in range(1, 7)] == rates
