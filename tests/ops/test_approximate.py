"""Reverse KL on a sample of the vocabulary."""

import pytest
import torch
from oracle import TOLERANCE, error, fused, peaked, per_token

from opdkern.ops import reference

VOCAB = 6000


@pytest.fixture(params=["native", "native-avx2", "portable"])
def cpu_backend(request, monkeypatch):
    name, _, instruction_set = request.param.partition("-")
    monkeypatch.setenv("OPDKERN_BACKEND", name)
    monkeypatch.setenv("OPDKERN_CPU", instruction_set)


def sharp(rows=150, **options):
    """Few tokens carry each row's mass, and the rows share most of them, as in text."""
    pair = peaked("cpu", (rows,), VOCAB, spread=2.0, **options)
    with torch.no_grad():
        pair.weight[:, 0] = pair.teacher_weight[:, 0] = -0.16 * torch.arange(1, VOCAB + 1).log()[torch.randperm(VOCAB)]
    pair.tokens = torch.distributions.Categorical(logits=pair.logits()[0].detach()).sample()
    return pair


def approximate(pair, seed=None, **options):
    if seed is not None:
        torch.manual_seed(seed)
    loss, stats = fused("reverse_kl", pair, approximate=True, return_stats=True, **options)
    return loss, stats, torch.autograd.grad(loss, pair.trainable)


def exact(pair, factors=1.0, **options):
    wide = pair.double()
    loss = (per_token("reverse_kl", wide, **options) * factors).sum()
    return loss, torch.autograd.grad(loss, wide.trainable)


def assert_near(pair, factors=1.0, **options):
    shared = {name: options[name] for name in ["temperature"] if name in options}
    (loss, stats, gradients), (wanted_loss, wanted) = (
        approximate(pair, reduction="sum", **options),
        exact(pair, factors, **shared),
    )
    assert 0 < stats["kept_share"].max() < 0.5
    assert error(loss, wanted_loss) < 0.02
    assert max(map(error, gradients, wanted)) < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gradients_are_within_one_percent(cpu_backend, dtype):
    mask, weights = torch.rand(150) > 0.2, torch.randn(150)
    assert_near(sharp(dtype=dtype, bias=True), mask * weights, mask=mask, weights=weights, temperature=0.9)


def test_caps_scales_and_padded_heads(cpu_backend):
    pair = sharp(dtype=torch.bfloat16)
    pair.head_options = {"softcap": 40.0, "scale": 1.1, "vocab_size": VOCAB - 7}
    pair.teacher_head_options = {"softcap": 50.0, "vocab_size": VOCAB - 7}
    assert_near(pair)


@pytest.mark.parametrize("max_workspace", [None, 1_500_000])
def test_autocast_gives_the_result_of_rounded_operands(max_workspace):
    pair = sharp(dtype=torch.bfloat16)
    pair = pair.map(lambda x: x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(pair, max_workspace=max_workspace)


@pytest.mark.parametrize("frozen", ["hidden", "weight"])
def test_a_frozen_input(frozen):
    pair = sharp(dtype=torch.bfloat16)
    getattr(pair, frozen).requires_grad_(False)
    assert_near(pair)


def test_one_row_with_all_the_weight_keeps_its_accuracy():
    weights = torch.eye(150)[7]
    assert_near(sharp(), weights, weights=weights)


def test_the_gradient_has_no_bias():
    pair = sharp(64)
    draws, (_, wanted) = [approximate(pair, seed, reduction="sum")[2][1] for seed in range(36)], exact(pair)
    assert error(torch.stack(draws).mean(0), wanted[1]) < error(draws[0], wanted[1]) / 4


def test_the_value_counts_teacher_mass_on_tokens_that_the_student_finds_rare():
    pair = sharp(400)
    with torch.no_grad():
        pair.teacher_weight[:, -1], pair.teacher_hidden[:, -1] = 0, 30 * (torch.rand(400) < 0.8)
        pair.teacher_weight[pair.weight[:, 0].argmin(), -1] = 0.8
    draws = [approximate(pair, seed, tokens=pair.tokens) for seed in range(30)]
    wanted = per_token("reverse_kl", pair.double()).mean()
    assert draws[0][1]["divergence"].median() < wanted / 4  # what the sample alone sees
    assert error(torch.stack([loss for loss, *_ in draws]).mean(), wanted) < 0.02
    logprobs = torch.stack([stats["teacher_logprobs"] for _, stats, _ in draws])
    assert error(logprobs.mean(), reference.logprobs(pair.logits()[1], pair.tokens)[0].mean()) < 0.02


def test_the_students_statistics_are_exact(cpu_backend):
    pair, mask = sharp(), torch.rand(150) > 0.2
    pair.tokens[::9] = pair.weight[:, 0].argmin()
    stats = approximate(pair, mask=mask, tokens=pair.tokens)[1]
    student, teacher = (reference.logprobs(logits, pair.tokens) for logits in pair.double().logits())
    assert error(stats["logprobs"], student[0] * mask) < TOLERANCE[torch.float32]
    assert error(stats["entropy"], student[1] * mask) < TOLERANCE[torch.float32]
    assert error(stats["teacher_logprobs"], teacher[0] * mask) < 0.01


def test_equal_models_give_zero():
    pair = sharp(dtype=torch.bfloat16)
    scale = approximate(pair)[2][0].abs().max()
    pair.teacher_hidden, pair.teacher_weight = pair.hidden.detach(), pair.weight.detach()
    loss, _, gradients = approximate(pair)
    assert loss.abs() < 1e-6
    assert all(gradient.abs().max() <= 1e-4 * scale for gradient in gradients)


def test_torchs_generator_decides_the_sample():
    pair = sharp(dtype=torch.bfloat16)
    first, again, other = (approximate(pair, seed)[2][1] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("rows", [1, 100])
def test_a_flat_student_is_exact(cpu_backend, rows):
    pair = peaked("cpu", (rows,), VOCAB, spread=0.3, bias=True)
    loss, stats, gradients = approximate(pair, reduction="sum")
    wanted_loss, wanted = exact(pair)
    assert (stats["kept_share"] == 1).all()
    assert max(map(error, (loss, *gradients), (wanted_loss, *wanted))) < TOLERANCE[torch.float32]


def test_evaluation_and_recomputing_are_exact():
    pair = sharp(20)
    with torch.no_grad():
        loss, stats = fused("reverse_kl", pair, approximate=True, return_stats=True)
        assert loss == fused("reverse_kl", pair)
    assert (stats["kept_share"] == 1).all()
    assert (approximate(pair, max_workspace=500_000)[1]["kept_share"] == 1).all()


def test_a_nan_reaches_the_loss(cpu_backend):
    pair = sharp(20)
    with torch.no_grad():
        pair.hidden[3, 1] = torch.nan
    assert approximate(pair)[0].isnan()


def test_everything_masked():
    loss, _, gradients = approximate(sharp(20), mask=torch.zeros(20))
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients)


def test_it_compiles():
    pair = sharp(20)
    compiled = torch.compile(lambda: fused("reverse_kl", pair, approximate=True), backend="aot_eager", fullgraph=True)
    torch.manual_seed(1)
    assert torch.equal(torch.autograd.grad(compiled(), pair.weight)[0], approximate(pair, 1)[2][1])
