import pytest
import torch
from oracle import TOLERANCE, both_schedules, check, error, every_loss, fused, interpreted, peaked

import opdkern
from opdkern.ops import reference


def test_row_offsets_past_two_to_the_31(device):
    # Only the three rows are ever touched, so on a CPU the rest takes no memory.
    dtype = torch.float32 if interpreted(device) else torch.bfloat16
    stride = 2**30 + 64
    storage = torch.empty(2 * stride + 192, dtype=dtype, device=device)
    # Spread and packed rows are aligned alike, so that a GPU sums them in the same order.
    logits, teacher_logits = (storage.as_strided((3, 96), (stride, 1), offset).normal_(0, 3) for offset in (0, 96))
    spread, packed = logits.detach().requires_grad_(), logits.clone().requires_grad_()
    got, want = opdkern.divergence(spread, teacher_logits), opdkern.divergence(packed, teacher_logits.clone())
    assert got == want
    assert torch.equal(*(torch.autograd.grad(loss, x)[0] for loss, x in [(got, spread), (want, packed)]))


def test_more_than_two_to_the_31_logits(best_device):
    pair = peaked(best_device, shape=(4,), vocab=2**17, width=2, dtype=torch.bfloat16)
    repeats = 2**31 // (4 * 2**17) + 1
    hidden, tokens = pair.hidden.detach().repeat(repeats, 1).requires_grad_(), pair.tokens.repeat(repeats)
    got = opdkern.linear_policy_loss(hidden, pair.weight, tokens, advantages=torch.ones_like(tokens), reduction="sum")
    exact = pair.double()
    want = torch.autograd.grad(-reference.logprobs(exact.logits()[0], exact.tokens)[0].sum(), exact.trainable)
    hidden_gradient, weight_gradient = torch.autograd.grad(got, [hidden, pair.weight])
    assert error(hidden_gradient[-4:], want[0]) < 2 * TOLERANCE[torch.bfloat16]
    assert error(weight_gradient, repeats * want[1]) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("loss", ["reverse_kl", "tokens"])
@both_schedules
def test_more_than_65536_tokens_in_a_row(device, loss, reduction):
    pair = peaked(device, shape=(1, 70_000), vocab=9, width=4, spread=1.0)
    # The interpreter takes milliseconds a row, so it scores only the far end.
    mask = (torch.arange(70_000) > 69_990)[None] if interpreted(device) else None
    check(loss, pair, 1e-4, reduction, mask)


@every_loss
@pytest.mark.parametrize("vocab", [7, 17, 2049])
def test_spare_lanes_carry_no_mass(device, loss, vocab):
    pair = peaked(device, vocab=vocab, bias=True, spread=1.0)
    pair.bias.data -= 300
    pair.teacher_head_options = {"bias": pair.bias.detach()}
    check(loss, pair, 5e-4)
    assert (opdkern.linear_logprobs(pair.hidden, pair.head, pair.tokens) <= 0).all()


def test_a_vocabulary_of_one(device):
    pair = peaked(device, vocab=1)
    assert not opdkern.linear_logprobs(pair.hidden, pair.head, pair.tokens).any()


def _sliced(x):
    return torch.nn.functional.pad(x, (1, 2, 1, 1))[..., 1:-1, 1:-2]


def _stepped(x):
    return x.repeat_interleave(2, -1)[..., ::2]


def _transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def _expanded(x):
    return x[:1].expand_as(x) if len(x) == 2 else x


@pytest.mark.parametrize("loss", ["reverse_kl", "tokens"])
@both_schedules
@pytest.mark.parametrize("layout", [_sliced, _stepped, _transposed, _expanded])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strided_tensors_match_their_copies(device, loss, reduction, layout, dtype):
    pair = peaked(device, dtype=dtype).map(lambda x: layout(x.detach()).requires_grad_(x.requires_grad))
    mask, weights = layout(torch.tensor([[1, 0, 1], [1, 1, 0]], device=device)), layout(torch.rand(2, 3, device=device))
    assert not any(x.is_contiguous() for x in (pair.hidden, pair.tokens, mask, weights))
    check(loss, pair, reduction=reduction, mask=mask, weights=weights)
    check(loss, pair, reduction=reduction)


@pytest.mark.parametrize("layout", [_sliced, _stepped, _transposed, _expanded])
def test_strided_logits_and_logprobs_match_their_copies(device, layout):
    strided = [layout(x) for x in torch.randn(2, 2, 3, 20, device=device)]
    results = []
    for student, teacher in (strided, [x.contiguous() for x in strided]):
        loss = opdkern.divergence(student.requires_grad_(), teacher)
        advantages = opdkern.opd_advantages(student, teacher, mask=layout(teacher > 0))
        results.append([loss, *torch.autograd.grad(loss, student), advantages])
    assert all(map(torch.equal, *results))


@every_loss
@both_schedules
@pytest.mark.parametrize("shape", [(), (1,), (2, 1, 3)])
def test_any_number_of_leading_dimensions(device, loss, reduction, shape):
    check(loss, peaked(device, shape=shape), reduction=reduction)


@pytest.mark.parametrize("loss", ["reverse_kl", "top_k", "tokens"])
@pytest.mark.parametrize("width", [8, 64], ids=["head_gradient_summed", "logit_gradient_kept"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_single_pass_over_several_chunks(device, chunk_rows, loss, width, dtype):
    chunk_rows(device, 5)
    mask = torch.arange(16, device=device) % 7 > 0
    check(loss, peaked(device, shape=(16,), width=width, dtype=dtype, bias=True, spread=2.0), mask=mask)


@every_loss
@both_schedules
def test_garbage_at_masked_positions_has_no_effect(device, loss, reduction):
    pair = peaked(device, bias=True)
    mask = torch.tensor([[True, False, True], [False, False, True]], device=device)
    weights = torch.rand(2, 3, device=device)

    def results():
        got = fused(loss, pair, reduction=reduction, mask=mask, weights=weights)
        return [got, *torch.autograd.grad(got.sum(), pair.trainable)]

    clean = results()
    pair.hidden.data[~mask], pair.teacher_hidden[~mask], pair.tokens[~mask], weights[~mask] = (
        torch.nan,
        torch.inf,
        -100,
        torch.nan,
    )
    assert all(map(torch.equal, results(), clean))
    assert not clean[1][~mask].any()


@every_loss
@pytest.mark.parametrize("reduction", ["token_mean", "sequence_mean", "sum", "none"])
@pytest.mark.parametrize("length", [0, 3])
def test_nothing_to_score_gives_a_zero_tied_to_the_graph(device, loss, reduction, length):
    pair = peaked(device, bias=True)
    pair.hidden = pair.hidden.detach()[:, :length].requires_grad_()
    pair.teacher_hidden, pair.tokens = pair.teacher_hidden[:, :length], pair.tokens[:, :length]
    got = fused(loss, pair, reduction=reduction, mask=torch.zeros_like(pair.tokens))
    assert got.sum() == 0
    assert all((gradient == 0).all() for gradient in torch.autograd.grad(got.sum(), pair.trainable))


@every_loss
@both_schedules
def test_one_token_left(device, loss, reduction):
    mask = torch.tensor([[0, 0, 0], [0, 1, 0]], device=device)
    check(loss, peaked(device, bias=True), reduction=reduction, mask=mask)


def test_a_step_with_no_tokens_may_have_a_normalizer_of_zero(best_device):
    pair = peaked(best_device)
    got = fused("reverse_kl", pair, mask=torch.zeros_like(pair.tokens), normalizer=torch.tensor(0))
    assert got == 0
    assert not torch.autograd.grad(got, pair.hidden)[0].any()


@every_loss
@pytest.mark.parametrize("reduction", ["token_mean", "sequence_mean"])
def test_any_split_of_a_batch_gives_the_same_gradient(best_device, loss, reduction):
    pair = peaked(best_device, shape=(4, 5))
    mask = torch.arange(5, device=best_device) < torch.tensor([[5], [0], [1], [3]], device=best_device)
    whole = torch.autograd.grad(fused(loss, pair, mask=mask, reduction=reduction), pair.trainable)
    normalizer = mask.sum() if reduction == "token_mean" else 3
    total = 0
    for rows in (slice(0, 1), slice(1, 2), slice(2, 4)):
        part = pair.map(lambda x, rows=rows: x[rows] if len(x) == 4 else x)
        total += fused(loss, part, mask=mask[rows], reduction=reduction, normalizer=normalizer)
    assert max(map(error, torch.autograd.grad(total, pair.trainable), whole)) < TOLERANCE[torch.float32]
