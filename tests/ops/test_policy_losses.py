import pytest
import torch
from oracle import TOLERANCE, assert_same, both_schedules, error, peaked

import opdkern
from opdkern.ops import reference

FP32 = TOLERANCE[torch.float32]


def scored(device):
    pair = peaked(device, shape=(2, 6))
    exact = pair.double()
    return pair, exact, *reference.logprobs(exact.logits()[0], exact.tokens)


@both_schedules
def test_every_term_of_the_policy_loss(device, reduction):
    pair, exact, logprobs, entropy = scored(device)
    ratios = torch.tensor([0.5, 0.85, 1.0, 1.25, 1.5, 4.0], device=device)
    old, ref = (logprobs - ratios.log()).detach(), logprobs.detach() + torch.randn_like(logprobs) / 2
    advantages, importance = torch.tensor([0.7, -1.3], device=device), torch.rand_like(old)
    got, stats = opdkern.linear_policy_loss(
        *(pair.hidden, pair.head, pair.tokens),
        advantages=advantages,
        old_logprobs=old,
        clip=(0.2, 0.3),
        dual_clip=2.5,
        importance_weights=importance,
        ref_logprobs=ref,
        kl_coef=0.1,
        entropy_coef=0.02,
        reduction=reduction,
        return_stats=True,
    )
    ratio, kl = (logprobs - old).exp(), (ref - logprobs).exp() - (ref - logprobs) - 1
    surrogate = torch.stack([0.7 * ratio[0].clamp(max=1.3), -1.3 * ratio[1].clamp(0.8, 2.5)])
    assert_same(got.sum(), pair, (-importance * surrogate + 0.1 * kl - 0.02 * entropy).sum(), exact, FP32)
    means = {"clip_fraction": 3 / 12, "dual_clip_fraction": 1 / 12, "approx_kl": -ratios.log().mean().item()}
    for name, mean in (means | {"ref_kl": kl.mean().item()}).items():
        assert stats[name].item() == pytest.approx(mean, rel=1e-4)


@pytest.mark.parametrize("regulation", [None, "clip", "log_scale"])
@both_schedules
def test_opd_is_reinforce_with_the_fused_advantages(device, regulation, reduction):
    pair, exact, logprobs, _ = scored(device)
    teacher = logprobs.detach() + torch.linspace(-14, 12, 12, device=device).view(2, 6)
    options = {"regulation": regulation, "reduction": reduction, "return_stats": True}
    got, stats = opdkern.linear_opd_loss(pair.hidden, pair.head, pair.tokens, teacher_logprobs=teacher, **options)
    advantages = reference.opd_advantages(logprobs, teacher, regulation)
    assert_same(got.sum(), pair, -(advantages * (logprobs - logprobs.detach()).exp()).sum(), exact, FP32)
    assert error(stats["advantages"], advantages) < FP32
    assert error(opdkern.opd_advantages(stats["logprobs"], teacher.float(), regulation=regulation), advantages) < FP32
    assert stats["advantage_clip_fraction"].item() == pytest.approx(3 / 12 * (regulation == "clip"))


@pytest.mark.parametrize("regulation", [None, "log_scale"])
def test_a_direct_estimator_is_differentiated_through_its_regulation(device, regulation):
    pair, exact, logprobs, _ = scored(device)
    teacher, importance = logprobs.detach() + torch.randn_like(logprobs), torch.rand_like(logprobs)
    options = {"estimator": "k2", "policy_gradient": False, "regulation": regulation, "importance_weights": importance}
    got = opdkern.linear_opd_loss(pair.hidden, pair.head, pair.tokens, teacher_logprobs=teacher, **options)
    want = (logprobs - teacher).square() / 2
    assert_same(got, pair, (importance * (want.log1p() if regulation else want)).mean(), exact, FP32)


@pytest.mark.parametrize("options", [{}, {"estimator": "k2", "policy_gradient": False}, None], ids=str)
def test_a_samplers_logprobs_become_importance_weights(best_device, options):
    pair, exact, logprobs, _ = scored(best_device)
    sampler, other = logprobs.detach() + torch.randn(2, *logprobs.shape, device=best_device)
    function, old = opdkern.linear_opd_loss, logprobs.detach()
    if options is None:
        function, old = opdkern.linear_policy_loss, other
    options = (
        {"advantages": other.sin(), "old_logprobs": old} if options is None else options | {"teacher_logprobs": other}
    )
    got = function(pair.hidden, pair.head, pair.tokens, **options, sampler_logprobs=sampler, max_importance=1.5)
    importance = (old - sampler).exp().clamp(max=1.5)
    want = function(exact.hidden, exact.head, exact.tokens, **options, importance_weights=importance)
    assert_same(got, pair, want, exact, FP32)


@both_schedules
@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, -torch.inf, -1e30])
def test_garbage_in_masked_constants_has_no_effect(device, reduction, garbage):
    pair = peaked(device)
    mask = torch.tensor([[True, False, True], [False, True, True]], device=device)
    clean = -torch.rand(2, 3, device=device)

    def results(values):
        shared = {"old_logprobs": values, "importance_weights": values, "mask": mask, "reduction": reduction}
        inputs = pair.hidden, pair.head, pair.tokens
        policy, policy_stats = opdkern.linear_policy_loss(
            *inputs, advantages=values, ref_logprobs=values, kl_coef=0.1, return_stats=True, **shared
        )
        opd, opd_stats = opdkern.linear_opd_loss(*inputs, teacher_logprobs=values, return_stats=True, **shared)
        gradients = torch.autograd.grad((policy + opd).sum(), pair.trainable)
        advantages, stats = opdkern.opd_advantages(values, 3 * values, mask=mask, return_stats=True)
        rollout = opdkern.rollout_weights(values, 2 * values, level="sequence", mask=mask)
        return [
            policy,
            opd,
            *gradients,
            *policy_stats.values(),
            *opd_stats.values(),
            advantages,
            *stats.values(),
            rollout,
        ]

    assert all(map(torch.equal, results(clean.masked_fill(~mask, garbage)), results(clean)))


@pytest.mark.parametrize("regulation", [None, "clip", "log_scale"])
@pytest.mark.parametrize("shape", [(3, 37), (2, 70_001), (5,), (2, 2, 3)])
def test_opd_advantages_and_their_statistics(device, regulation, shape):
    logprobs, teacher = -torch.rand(2, *shape, device=device).pow(4) * 20
    mask = torch.rand(shape, device=device) > 0.2
    mask[0] = False
    options = {"regulation": regulation} | ({"bounds": (-3.0, 1.0)} if regulation == "clip" else {})
    got, stats = opdkern.opd_advantages(logprobs.requires_grad_(), teacher, mask=mask, return_stats=True, **options)
    raw = reference.opd_advantages(logprobs.double(), teacher.double()) * mask
    want = reference.opd_advantages(logprobs.double(), teacher.double(), **options) * mask
    lengths = mask.sum(-1).clamp(min=1)
    assert not got.requires_grad
    assert ((got - want).abs() <= 1e-6 * want.abs()).all()
    assert error(stats["response_mean"], want.sum(-1) / lengths) < 1e-4
    assert error(stats["raw_response_mean"], raw.sum(-1) / lengths) < 1e-4
    clipped = (raw != want).sum() / mask.sum() if regulation == "clip" else 0
    assert stats["clip_fraction"].item() == pytest.approx(float(clipped))


@pytest.mark.parametrize("regulation", [None, "clip", "log_scale"])
def test_opd_advantages_at_the_extremes(device, regulation):
    teacher = torch.tensor([1e-9, -1e-20, 0, -1e30, -torch.inf, torch.nan], device=device)
    got = opdkern.opd_advantages(torch.zeros_like(teacher), teacher, regulation=regulation)
    want = reference.opd_advantages(torch.zeros_like(teacher), teacher.double(), regulation)
    torch.testing.assert_close(got, want.float(), rtol=1e-6, atol=0, equal_nan=True)
    for empty in (teacher.new_zeros(0, 3), teacher.new_zeros(3, 0)):
        got, stats = opdkern.opd_advantages(empty, empty, regulation=regulation, return_stats=True)
        assert got.shape == empty.shape
        assert stats["clip_fraction"] == 0


def test_a_group_of_equal_rewards_has_no_advantage(best_device):
    rewards, groups = torch.full((7,), 9.7, device=best_device), torch.full((7,), 42, device=best_device)
    assert not opdkern.group_advantages(rewards, groups).any()
