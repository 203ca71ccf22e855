"""The divergence from a teacher's listed tokens, and the log-probs that every divergence gives on the side."""

import pytest
import torch
from oracle import TOLERANCE, assert_same, both_schedules, error, every_kind, from_logits, fused, peaked

import opdkern
from opdkern.ops import reference

CUT = {"kind": "forward_kl", "tail": "cut"}


def listed(pair, k):
    logprobs, ids = pair.double().logits()[1].log_softmax(-1).topk(k)
    return ids, logprobs.float()


def check(pair, top, tolerance=TOLERANCE[torch.float32], reduction="sum", **options):
    got = opdkern.linear_top_k_divergence(pair.hidden, pair.head, *top, reduction=reduction, **options)
    exact = pair.double()
    want = reference.top_k_divergence(exact.logits()[0], top[0], top[1].double(), **options)
    assert_same(got, pair, want.sum() if reduction == "sum" else want, exact, tolerance)


@every_kind
@both_schedules
def test_the_bucket(device, kind, reduction):
    pair = peaked(device, bias=True)
    check(pair, listed(pair, 5), reduction=reduction, kind=kind, temperature=0.9)


@pytest.mark.parametrize("options", [{}, CUT | {"logprob_floor": -8.0}], ids=["bucket", "cut"])
def test_a_capped_head(device, options):
    pair = peaked(device)
    pair.head_options = {"softcap": 1.5 if not options else 20.0, "scale": 0.5}
    check(pair, listed(pair, 40), **options)


def test_bf16_keeps_its_logits_wide(best_device):
    pair = peaked(best_device, dtype=torch.bfloat16)
    check(pair, listed(pair, 8), TOLERANCE[torch.bfloat16])


@every_kind
def test_tiny_remainders_keep_their_accuracy(device, kind):
    logits = torch.randn(4, 200, device=device)
    logits[:, 0] += 25
    pair = from_logits(logits, logits + torch.arange(200, device=device).clamp(max=1))
    check(pair, listed(pair, 3), 1e-4, kind=kind)


def test_a_student_with_no_mass_left_is_pulled_back_to_the_teachers_remainder(device):
    logits = torch.randn(4, 200, device=device)
    pair = from_logits(logits + 120 * (logits >= logits.topk(3).values[:, -1:]), logits)
    check(pair, listed(pair, 3), kind="forward_kl")


@every_kind
def test_listing_every_token_gives_the_exact_divergence(best_device, kind):
    pair = peaked(best_device, vocab=40)
    got = opdkern.linear_top_k_divergence(pair.hidden, pair.head, *listed(pair, 40), kind=kind)
    exact = pair.double()
    assert_same(got, pair, fused(kind, exact), exact, TOLERANCE[torch.float32])


def test_a_remainder_lost_to_rounding_gives_a_loss_near_the_true_one(best_device):
    logits = torch.randn(4, 200, device=best_device)
    pair = from_logits(logits + 6 * (logits == logits.amax(1, keepdim=True)), logits * 30)
    ids, _ = listed(pair, 20)
    rounded = pair.logits()[1].log_softmax(-1).gather(1, ids)
    got = opdkern.linear_top_k_divergence(pair.hidden, pair.head, ids, rounded)
    assert 0.1 < got / fused("reverse_kl", pair) < 1


@both_schedules
def test_stats_and_masked_garbage(best_device, chunk_rows, reduction):
    chunk_rows(best_device, 4)
    pair, mask = peaked(best_device, (3, 5)), torch.rand(3, 5, device=best_device) > 0.3
    ids, logprobs = listed(pair, 6)
    garbage = ids.masked_fill(~mask[..., None], -100), logprobs.masked_fill(~mask[..., None], torch.nan)
    module = opdkern.nn.LinearTopKDivergence(reduction=reduction, return_stats=True)
    loss, stats = module(pair.hidden, pair.head, *garbage, mask=mask, tokens=pair.tokens)
    exact = pair.double()
    logits = exact.logits()[0]
    want = dict(zip(("logprobs", "entropy"), reference.logprobs(logits, pair.tokens), strict=True))
    want["divergence"] = reference.top_k_divergence(logits, ids, logprobs.double())
    want["student_mass"], want["teacher_mass"] = logits.softmax(-1).gather(-1, ids).sum(-1), logprobs.exp().sum(-1)
    assert stats.keys() == want.keys()
    assert max(error(stats[name], want[name] * mask) for name in want) < TOLERANCE[torch.float32]
    assert_same(loss.sum(), pair, (want["divergence"] * mask).sum(), exact, TOLERANCE[torch.float32])


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"top_k": 5, "renormalize": True}], ids=str)
def test_a_divergence_gives_both_models_logprobs_of_tokens(device, options):
    pair, mask = peaked(device, width=2), torch.tensor([[1, 0, 1], [1, 1, 1]], device=device)
    pair.teacher_head_options = {"softcap": 20.0}
    tokens = pair.tokens.masked_fill(mask == 0, -100)
    stats = fused("jsd", pair, **options, temperature=0.7, mask=mask, tokens=tokens, return_stats=True)[1]
    for name, logits in zip(("logprobs", "teacher_logprobs"), pair.double().logits(), strict=True):
        assert error(stats[name], reference.logprobs(logits, pair.tokens, 0.7)[0] * mask) < TOLERANCE[torch.float32]
