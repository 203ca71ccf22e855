import itertools

import pytest
import torch
from oracle import TOLERANCE, assert_same, both_schedules, check, error, every_loss, fused, peaked, per_token
from torch.utils.checkpoint import checkpoint

import opdkern
from opdkern.ops import reference

FP32 = TOLERANCE[torch.float32]


@every_loss
def test_each_rows_upstream_gradient_reaches_every_input(device, loss):
    pair = peaked(device, bias=True)
    exact, upstream = pair.double(), torch.tensor([[0.0, 3.0, -1.0], [0.1, 0.0, 7.0]], device=device)
    assert_same(fused(loss, pair, reduction="none") * upstream, pair, per_token(loss, exact) * upstream, exact, FP32)
    check(loss, pair, weights=upstream)


@every_loss
@pytest.mark.parametrize("width", [2, 32], ids=["head_gradient_summed", "logit_gradient_kept"])
def test_a_loss_scaled_summed_and_changed_in_place(device, loss, width):
    pair = peaked(device, bias=True, width=width, spread=2.0)
    exact = pair.double()
    got, want = fused(loss, pair), per_token(loss, exact).mean()
    got *= -0.3
    got += pair.hidden.square().mean() / 100
    got, want = got.exp(), (-0.3 * want + exact.hidden.square().mean() / 100).exp()
    first = torch.autograd.grad(got, pair.trainable, retain_graph=True)
    for gradient in first:
        gradient.fill_(torch.nan)
    assert_same(got, pair, want, exact, FP32)


def test_logprobs_and_entropy_may_be_changed_in_place(device):
    pair = peaked(device)
    exact = pair.double()
    logprobs, entropy = opdkern.linear_logprobs(pair.hidden, pair.head, pair.tokens, temperature=2, return_entropy=True)
    want = reference.logprobs(exact.logits()[0], exact.tokens, 2)
    assert_same(logprobs.mul_(2) * entropy.add_(1), pair, 2 * want[0] * (want[1] + 1), exact, FP32)


@pytest.fixture
def products(device, monkeypatch):
    """Counts the multiply-adds of every product."""
    backend, counts = type(opdkern.kernels.select(device, torch.float32)), []
    matmul = backend.matmul

    def counting(self, a, b, out, *, add):
        counts.append(a.numel() * b.shape[1])
        matmul(self, a, b, out, add=add)

    monkeypatch.setattr(backend, "matmul", counting)
    return counts


@both_schedules
@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_only_the_gradients_asked_for_are_computed(device, products, reduction, needs):
    pair = peaked(device, bias=True)
    for tensor, needed in zip((pair.hidden, pair.weight, pair.bias), needs, strict=True):
        tensor.requires_grad_(needed)
    check("reverse_kl", pair, reduction=reduction, mask=torch.tensor([[1, 0, 0], [1, 1, 1]], device=device))
    projections = (16 + 19) * (1 if reduction == "sum" else 2)
    assert sum(products) == 4 * 301 * (projections + 16 * needs[0] + 16 * needs[1] + needs[2])


@every_loss
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_only_projects(device, products, loss, mode):
    pair = peaked(device)
    with mode():
        got = fused(loss, pair)
    assert sum(products) == 6 * 301 * (16 if loss == "tokens" else 16 + 19)
    assert not got.requires_grad
    assert error(got, fused(loss, pair)) < 1e-6


@both_schedules
def test_the_teacher_gets_no_gradient(best_device, reduction):
    pair = peaked(best_device)
    teacher = pair.teacher_hidden.requires_grad_(), pair.teacher_weight.requires_grad_()
    fused("jsd", pair, reduction=reduction).sum().backward()
    assert [tensor.grad for tensor in teacher] == [None, None]


@every_loss
@both_schedules
def test_double_backward_raises(best_device, loss, reduction):
    pair = peaked(best_device)
    total = fused(loss, pair, reduction=reduction).sum() + pair.hidden.pow(3).sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(total, pair.hidden, create_graph=True)


@every_loss
@both_schedules
@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_an_activation_checkpoint(best_device, loss, reduction, reentrant):
    pair = peaked(best_device)
    exact = pair.double()

    def region(hidden):
        return fused(loss, pair.map(lambda x: hidden * 1 if x is pair.hidden else x), reduction=reduction).sum()

    checkpoint(region, pair.hidden, use_reentrant=reentrant).backward()
    per_token(loss, exact).sum().backward()
    assert max(error(a.grad, b.grad) for a, b in zip(pair.trainable, exact.trainable, strict=True)) < FP32


@every_loss
@both_schedules
def test_trainable_weights_get_their_gradient(best_device, loss, reduction):
    pair = peaked(best_device)
    weights = torch.rand(2, 3, device=best_device, requires_grad=True)
    (gradient,) = torch.autograd.grad(fused(loss, pair, weights=weights, reduction=reduction).sum(), weights)
    assert error(gradient, per_token(loss, pair.double())) < FP32


OBJECTIVES = {
    "closure": lambda logprobs, other: -(logprobs - other).exp(),
    "sequence_ratio": lambda logprobs, other: (logprobs - other).mean(-1, keepdim=True).exp().expand_as(logprobs),
    "detached_baseline": lambda logprobs, other: logprobs * (logprobs - logprobs.mean()).detach() * other,
    "later_tokens": lambda logprobs, other: logprobs * (logprobs - other).detach().flip(-1).cumsum(-1).flip(-1),
}


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("spans_tokens", [False, True])
def test_any_objective_is_right_without_being_declared(device, chunk_rows, products, name, spans_tokens):
    chunk_rows(device, 2)
    pair = peaked(device)
    exact, objective = pair.double(), OBJECTIVES[name]
    parameter = torch.randn(2, 3, device=device, requires_grad=True)
    other = parameter.sin()
    inputs = pair.hidden, pair.head, pair.tokens
    got = opdkern.linear_token_loss(*inputs, lambda logprobs: objective(logprobs, other), spans_tokens=spans_tokens)
    want = objective(reference.logprobs(exact.logits()[0], exact.tokens)[0], parameter.sin()).mean()
    gradients = torch.autograd.grad(got, [*pair.trainable, parameter], materialize_grads=True)
    wanted = torch.autograd.grad(want, [*exact.trainable, parameter], materialize_grads=True)
    assert error(got, want) < FP32
    assert all(error(a, b) < FP32 if b.any() else not a.any() for a, b in zip(gradients, wanted, strict=True))
    if name == "closure" or spans_tokens:
        assert sum(products) == 6 * 301 * 16 * (3 + spans_tokens)


def test_modules_hold_options_and_calls_override_them(best_device):
    pair = peaked(best_device)
    states, scored = (
        (pair.hidden, pair.head, pair.teacher_hidden, pair.teacher_head),
        (pair.hidden, pair.head, pair.tokens),
    )
    values = torch.randn(2, 3, device=best_device)
    for module, function, args, kwargs in [
        (opdkern.nn.LinearDivergence, opdkern.linear_divergence, states, {}),
        (opdkern.nn.Divergence, opdkern.divergence, pair.logits(), {}),
        (opdkern.nn.LinearLogprobs, opdkern.linear_logprobs, scored, {}),
        (opdkern.nn.LinearTokenLoss, opdkern.linear_token_loss, scored, {"objective": torch.neg}),
        (
            opdkern.nn.LinearPolicyLoss,
            opdkern.linear_policy_loss,
            scored,
            {"advantages": values, "old_logprobs": values},
        ),
        (opdkern.nn.LinearOPDLoss, opdkern.linear_opd_loss, scored, {"teacher_logprobs": values}),
    ]:
        assert torch.equal(module(temperature=2)(*args, **kwargs), function(*args, temperature=2, **kwargs))
        assert torch.equal(module(temperature=2)(*args, temperature=1, **kwargs), function(*args, **kwargs))
        with pytest.raises(TypeError, match="no option 'temprature'"):
            module(temprature=2)
