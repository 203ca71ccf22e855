import pytest
import torch
from oracle import (
    KINDS,
    TOLERANCE,
    assert_same,
    both_schedules,
    check,
    error,
    every_kind,
    every_loss,
    from_logits,
    fused,
    interpreted,
    peaked,
    per_token,
)

import opdkern
from opdkern.ops import reference
from opdkern.ops.engine.workspace import Workspace


@every_loss
@both_schedules
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_matches_fp64_on_peaked_logits(device, loss, reduction, dtype):
    pair = peaked(device, vocab=2500, dtype=dtype, bias=True)
    assert pair.logits()[0].max() > 20
    check(loss, pair, reduction=reduction)


@every_loss
@both_schedules
def test_fp64_inputs_stay_fp64(best_device, loss, reduction):
    check(loss, peaked(best_device, dtype=torch.float64, bias=True), reduction=reduction)


def test_the_bf16_tolerance_would_catch_rounded_logits(best_device):
    pair = peaked(best_device, vocab=2500, dtype=torch.bfloat16)
    exact = pair.double()
    rounded = reference.divergence(*(logits.bfloat16().float() for logits in pair.logits()))
    got, want = (
        torch.autograd.grad(v.sum(), p.hidden)[0] for v, p in [(rounded, pair), (per_token(KINDS[0], exact), exact)]
    )
    assert error(got, want) > 3 * TOLERANCE[torch.bfloat16]


@every_kind
@both_schedules
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("top_k", [1, 4, 1000])
def test_top_k(device, kind, reduction, renormalize, top_k):
    pair = peaked(device, shape=(3,))
    if top_k == 1 and renormalize:
        assert not fused(kind, pair, top_k=1, renormalize=True, reduction=reduction).any()
    else:
        check(kind, pair, reduction=reduction, top_k=top_k, renormalize=renormalize)


@every_kind
@both_schedules
def test_a_student_near_its_teacher_keeps_relative_accuracy(device, kind, reduction):
    logits = torch.randn(4, 300, device=device) * 2
    pair = from_logits(logits, logits + 1e-3 * torch.randn_like(logits))
    assert per_token(kind, pair.double()).max() < 1e-6
    check(kind, pair, 2e-3, reduction)


@every_kind
@both_schedules
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_equal_models_give_zero(device, kind, reduction, dtype):
    pair = peaked(device, dtype=dtype)
    pair.teacher_hidden, pair.teacher_weight = pair.hidden, pair.weight
    loss = fused(kind, pair, reduction=reduction, temperature=0.7)
    assert not loss.any()
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss.sum(), pair.trainable))


@every_loss
@both_schedules
@pytest.mark.parametrize("teacher_agrees", [True, False])
def test_a_token_near_probability_one_keeps_relative_accuracy(device, loss, reduction, teacher_agrees):
    logits, teacher_logits = torch.randn(2, 3, 200, device=device)
    logits[:, 77] = 25.0
    teacher_logits[:, 77 if teacher_agrees else 5] = 24.0
    assert (logits.softmax(-1)[:, 77] == 1).all()
    check(loss, from_logits(logits, teacher_logits), 1e-4, reduction)


@every_loss
def test_backward_trusts_the_saved_peak_over_a_product_that_rounds_differently(device, loss, monkeypatch):
    logits, teacher_logits = torch.randn(2, 3, 200, device=device)
    logits[:, 77], teacher_logits[:, 77] = 25.0, 24.0
    pair = from_logits(logits, teacher_logits)
    got, exact = fused(loss, pair, reduction="none"), pair.double()
    backend = type(opdkern.kernels.select(device, torch.float32))
    matmul = backend.matmul

    def one_ulp_off(self, a, b, out, *, add):
        matmul(self, a, b, out, add=add)
        out[out == 25] += 2e-6

    monkeypatch.setattr(backend, "matmul", one_ulp_off)
    assert_same(got, pair, per_token(loss, exact), exact, 1e-4)


def test_a_long_flat_tail_is_counted(device):
    logits = torch.full((1, 150_000), -17.0, device=device)
    logits[0, :40] = 0.0
    teacher_logits = logits.clone()
    teacher_logits[0, 40:] = -50.0
    got = opdkern.divergence(logits, teacher_logits, kind="forward_kl")
    assert error(got, reference.divergence(logits.double(), teacher_logits.double(), "forward_kl")[0]) < 2e-2


@every_loss
@both_schedules
def test_a_low_temperature_stays_finite(device, loss, reduction):
    pair = peaked(device, noise=1.0)
    assert (pair.logits()[0].div(0.02).softmax(-1) == 0).any()
    got = fused(loss, pair, reduction=reduction, temperature=0.02)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(got.sum(), pair.trainable))
    want = per_token(loss, pair.double(), temperature=0.02)
    assert error(got.sum(), want.sum()) < 1e-4


@every_kind
@pytest.mark.parametrize("banned", [-1e4, -torch.inf, torch.finfo(torch.float32).min])
def test_entries_that_underflow_under_both_models_are_absent(device, kind, banned):
    logits, teacher_logits = torch.randn(2, 3, 50, device=device) * 3
    exact = logits[:, 10:].double().requires_grad_()
    want = reference.divergence(exact, teacher_logits[:, 10:].double(), kind, temperature=0.5).sum()
    logits[:, :10] = teacher_logits[:, :10] = banned
    got = opdkern.divergence(logits.requires_grad_(), teacher_logits, kind=kind, temperature=0.5, reduction="sum")
    (gradient,) = torch.autograd.grad(got, logits)
    assert error(got, want) < 1e-5
    assert error(gradient[:, 10:], torch.autograd.grad(want, exact)[0]) < 1e-5
    assert not gradient[:, :10].any()


@pytest.mark.parametrize("loss", ["reverse_kl", "tokens"])
@both_schedules
def test_error_does_not_grow_with_hundreds_of_chunks(device, monkeypatch, loss, reduction):
    # Equal rows are the worst case for a running sum in bf16.
    pair = peaked(device, shape=(1,), vocab=40, width=8, dtype=torch.bfloat16, spread=1.0)
    pair.hidden = pair.hidden.detach().repeat(200, 1).requires_grad_()
    pair.teacher_hidden, pair.tokens = pair.teacher_hidden.repeat(200, 1), pair.tokens.repeat(200)
    exact = pair.double()
    (want,) = torch.autograd.grad(per_token(loss, exact).sum(), exact.weight)

    def error_with(rows):
        monkeypatch.setattr(Workspace, "chunk_rows", lambda self, gradient: rows)
        monkeypatch.setattr(Workspace, "tile_shape", lambda self, total: (rows, 40))
        return error(torch.autograd.grad(fused(loss, pair, reduction=reduction).sum(), pair.weight)[0], want)

    assert error_with(rows=1) < 1.1 * error_with(rows=200) < TOLERANCE[torch.bfloat16]


@every_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_recomputed_tiles_agree_with_the_saved_normaliser(device, loss, dtype):
    pair = peaked(device, vocab=700, dtype=dtype, bias=True)
    check(loss, pair, max_workspace=32_000)


@pytest.mark.parametrize("loss", ["reverse_kl", "tokens"])
def test_fp16_applies_the_loss_scale_before_narrowing(device, loss):
    pair = peaked(device, dtype=torch.float16)
    exact = pair.double()
    # Unscaled, every entry of this gradient is below fp16's smallest number.
    got = fused(loss, pair, normalizer=2.0**32) * 2.0**32
    assert_same(got, pair, per_token(loss, exact).sum(), exact, TOLERANCE[torch.float16])


def test_a_real_fp16_overflow_reaches_the_scaler(device):
    pair = peaked(device, dtype=torch.float16)
    gradients = torch.autograd.grad(fused("reverse_kl", pair) * 2.0**40, pair.trainable)
    assert not any(gradient.isfinite().all() for gradient in gradients)


@every_loss
@both_schedules
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_logit_is_not_hidden(device, loss, reduction, poison):
    pair = peaked(device, bias=True)
    pair.bias.data[pair.tokens[0, 0]] = poison
    got = fused(loss, pair, reduction=reduction)
    assert not got.isfinite().any()
    assert not torch.autograd.grad(got.sum(), pair.hidden)[0].isfinite().all()


@pytest.mark.parametrize(("beta", "kind"), [(0, "forward_kl"), (1, "reverse_kl")])
def test_jsd_is_a_kl_at_each_end_and_fades_to_zero_beside_it(device, beta, kind):
    pair = peaked(device)
    kl = fused(kind, pair)
    assert fused("jsd", pair, beta=beta) == kl
    beside = abs(beta - 1e-7)
    assert fused("jsd", pair, beta=beside).item() == pytest.approx(1e-7 * kl.item(), rel=1e-2)
    for interior in (beside, abs(beta - 0.1)):
        check("jsd", pair, 1e-4, beta=interior)


@every_loss
@both_schedules
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_rounds_the_operands_and_returns_fp32_gradients(device, loss, reduction, dtype):
    pair = peaked(device, bias=True)
    with torch.autocast(device.type, dtype):
        got = fused(loss, pair, reduction=reduction)
    exact = pair.map(lambda x: x.to(dtype) if x.is_floating_point() else x).double()
    want = per_token(loss, exact)
    assert got.dtype == torch.float32
    assert error(got.sum(), want.sum()) < TOLERANCE[torch.float32]
    with torch.autocast(device.type, dtype):
        assert_same(got.sum(), pair, want.sum(), exact, TOLERANCE[dtype])


@every_loss
@both_schedules
def test_the_models_may_differ_in_precision(device, loss, reduction):
    pair = peaked(device)
    pair.teacher_hidden, pair.teacher_weight = pair.teacher_hidden.bfloat16(), pair.teacher_weight.bfloat16()
    check(loss, pair, reduction=reduction)


@every_kind
@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_divergence_on_logits(device, kind, top_k, dtype, masked):
    logits, teacher_logits = (x.detach().to(dtype) for x in peaked(device).logits())
    mask = torch.tensor([[1, 0, 1], [0, 1, 1]], device=device) if masked else None
    exact = logits.double().requires_grad_()
    options = {"kind": kind, "top_k": top_k, "temperature": 1.5}
    want = reference.divergence(exact, teacher_logits.double(), **options)
    want = (want[mask.bool()] if masked else want).mean()
    got = opdkern.divergence(logits.requires_grad_(), teacher_logits, mask=mask, **options)
    assert error(got, want) < TOLERANCE[torch.float32]
    assert error(torch.autograd.grad(got, logits)[0], torch.autograd.grad(want, exact)[0]) < TOLERANCE[dtype]


def test_gradients_are_rounded_to_nearest(device):
    if interpreted(device):
        pytest.skip("the interpreter's tiles stay fp32")
    logits, teacher_logits = torch.randn(2, 8, 1000, device=device).bfloat16()
    narrow, wide = logits.requires_grad_(), logits.detach().float().requires_grad_()
    got, want = (torch.autograd.grad(opdkern.divergence(x, teacher_logits), x)[0] for x in (narrow, wide))
    assert (got == want.bfloat16()).float().mean() > 0.99


def test_statistics(device):
    pair = peaked(device)
    logp, logq = (logits.detach().log_softmax(-1) for logits in pair.double().logits())
    top, ids = logp.topk(5)
    for loss, expected in [
        ("jsd", {"divergence": per_token("jsd", pair.double())}),
        ("top_k", {"student_mass": top.exp().sum(-1), "teacher_mass": logq.gather(-1, ids).exp().sum(-1)}),
        ("tokens", {"logprobs": logp.gather(-1, pair.tokens[..., None])[..., 0]}),
    ]:
        _, stats = fused(loss, pair, return_stats=True)
        for name, want in {"entropy": -(logp.exp() * logp).sum(-1), **expected}.items():
            assert error(stats[name], want) < TOLERANCE[torch.float32]
            assert not stats[name].requires_grad
