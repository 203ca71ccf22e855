import importlib
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_refused, error, quick, seeds

import opdkern
from opdkern.ops.align import matching, reference

ragged = st.lists(st.lists(st.integers(1, 24), min_size=2, max_size=4), min_size=1, max_size=3)


def batch(lengths, device, tokens=5):
    """Thinking that clusters around a few decisions, so that matches and changes of decision both occur."""
    turns, decisions = sum(map(sum, lengths)), torch.randn(4, 12)
    topic = decisions[torch.randint(4, (turns // 3 + 1,)).repeat_interleave(3)[:turns]]
    tensors = {
        "student": topic + 0.4 * torch.randn(turns, 12),
        "teacher": topic + 0.4 * torch.randn(turns, 12),
        "logprobs": -8 * torch.rand(turns, 5, tokens),
        "counts": torch.randint(1, tokens + 1, (turns,)),
        "advantages": torch.randn(sum(map(len, lengths))),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def pipeline(x, lengths, **options):
    matches = opdkern.match_turns(x["student"], x["teacher"], lengths)
    own, teacher, cross = x["logprobs"][:, 0], x["logprobs"][:, 1], x["logprobs"][:, 2:].transpose(0, 1)
    gaps = opdkern.rectify_gaps(own, teacher, cross, x["counts"], weights=matches.weights, alpha=matches.alpha)
    given = {"advantages": x["advantages"], "distance": matches.distance, "return_stats": True}
    return matches, *opdkern.span_credit(gaps, x["counts"], lengths, **given, **options)


@pytest.mark.parametrize("tokens", [5, 700])
def test_the_pipeline_matches_fp64(device, tokens):
    lengths = [[9, 1, 20], [3, 17], [2, 2, 5, 11]]
    x = batch(lengths, device, tokens)
    matches, got, _ = pipeline(x, lengths)
    x = {name: tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu() for name, tensor in x.items()}
    sources, weights, alpha, distance = reference.match_turns(x["student"], x["teacher"], lengths)
    own, teacher, *cross = x["logprobs"].unbind(1)
    gaps = reference.rectify_gaps(own, teacher, torch.stack(cross), weights, alpha)
    assert torch.equal(matches.sources.cpu(), sources)
    torch.testing.assert_close(matches.distance.cpu().double(), distance, rtol=0, atol=5e-6, equal_nan=True)
    assert error(got, reference.span_credit(gaps, x["counts"], lengths, x["advantages"], distance)) < 1e-5


@quick
@given(
    seed=seeds,
    lengths=ragged,
    allocation=st.sampled_from(["span", "turn", "token", "random"]),
    tau=st.sampled_from([1e-3, 0.5, 5.0]),
    bounds=st.sampled_from([(0, 4), (0.8, 1.2), (0, 1), (1, 3), (0, 1e6)]),
)
def test_credit_is_conserved_and_bounded(best_device, seed, lengths, allocation, tau, bounds):
    torch.manual_seed(seed)
    x = batch(lengths, best_device)
    _, got, stats = pipeline(
        x, lengths, allocation=allocation, tau_credit=tau, density_min=bounds[0], density_max=bounds[1]
    )
    sizes = [turns for task in lengths for turns in task]
    for advantage, values, counts in zip(x["advantages"], got.split(sizes), x["counts"].split(sizes), strict=True):
        assert values.sum().item() == pytest.approx((advantage * counts.sum()).item(), rel=1e-5)
        assert (values * advantage >= 0).all()
    eta = 1 if allocation == "token" else 0.5
    assert stats["turn_weight"].min() >= 1 - eta + eta * bounds[0] - 1e-6
    assert stats["turn_weight"].max() <= 1 - eta + eta * bounds[1] + 1e-6


@quick
@given(seed=seeds, turns=st.integers(1, 80), min_span=st.integers(1, 4), slack=st.integers(0, 6))
def test_spans_keep_their_bounds_and_the_specified_order_of_cuts(best_device, seed, turns, min_span, slack):
    torch.manual_seed(seed)
    # Few values, so that ties abound.
    distance = torch.tensor([torch.nan, 0, 1 / 64, 1 / 32, 1 / 2])[torch.randint(5, (turns,))].to(best_device)
    ones, max_span = torch.ones_like(distance), 2 * min_span - 1 + slack
    given = {"advantages": ones[:1], "distance": distance, "min_span": min_span, "max_span": max_span}
    _, stats = opdkern.span_credit(ones, ones.long(), [[turns]], return_stats=True, **given)
    bounds = [0, *stats["cuts"].nonzero()[:, 0].tolist(), turns]
    assert all(min(min_span, turns) <= size <= max_span for size in torch.tensor(bounds).diff())
    assert bounds == reference.span_bounds(distance.tolist(), stats["theta"].item(), 0.01, min_span, max_span)


@quick
@given(seed=seeds, lengths=ragged, block=st.sampled_from([1, 1 << 20]))
def test_the_order_and_grouping_of_tasks_change_nothing(best_device, seed, lengths, block):
    torch.manual_seed(seed)
    x = batch(lengths, best_device)

    def reverse(values, count):
        return torch.cat(values.split([count(task) for task in lengths])[::-1])

    reordered = {name: reverse(values, len if name == "advantages" else sum) for name, values in x.items()}
    want = reverse(pipeline(x, lengths)[1], sum)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(matching._BLOCK_ENTRIES, best_device.type, block)
        assert error(pipeline(reordered, lengths[::-1])[1], want) < 1e-5


def test_the_action_filter_drops_sources_without_refilling(best_device):
    lengths = [[6, 6, 6, 6, 6]]
    x = batch(lengths, best_device)
    plain = opdkern.match_turns(x["student"], x["teacher"], lengths, gamma=0.0, top_k=2)
    kept = opdkern.match_turns(
        x["student"], x["teacher"], lengths, gamma=0.0, top_k=2, keep=lambda v, u: (v + u) % 2 == 0
    )
    even = (plain.sources + torch.arange(30, device=best_device)[:, None]) % 2 == 0
    assert torch.equal(kept.sources, torch.where(even, plain.sources, -1))
    assert set(kept.weights.sum(1).round(decimals=5).tolist()) == {0, 1}
    assert torch.equal(kept.distance.nan_to_num(), plain.distance.nan_to_num())


def test_one_invalid_turn_among_equal_rewards(best_device):
    inputs = torch.zeros(8, device=best_device), [[50] * 8]
    valid = torch.arange(400, device=best_device) != 7
    advantages, residual = opdkern.outcome_advantages(*inputs, action_valid=valid)
    assert not advantages.any()
    assert residual[7].item() == pytest.approx(-0.1 * 399 / 400)
    assert residual.sum().abs() < 1e-6
    assert opdkern.outcome_advantages(*inputs, action_valid=valid, invalid_residual="released")[1][7] < -19


def test_under_torch_compile(best_device):
    lengths = [[4, 9]]
    x = batch(lengths, best_device)
    assert torch.equal(torch.compile(pipeline, backend="aot_eager")(x, lengths)[1], pipeline(x, lengths)[1])


@pytest.mark.skipif(not shutil.which("nvcc"), reason="the CUDA kernel is built only where nvcc is found")
def test_the_cuda_kernel_was_built_and_reports_a_failed_launch():
    with pytest.raises(RuntimeError, match="did not launch"):
        importlib.import_module("opdkern._cuda").span_credit((1, [0] * 9, (0, 1, 1, 1, 0, 1, 1), [0] * 8), 10_000, 0)


ONES, COUNTS = torch.ones(4, 3), torch.tensor([3, 1, 2, 2])
TURNS = {"lengths": [[1, 3]]}
SOUND = {
    "match_turns": TURNS | {"student_embeddings": ONES, "teacher_embeddings": ONES},
    "rectify_gaps": {"logprobs": ONES, "teacher_logprobs": ONES, "cross_logprobs": ONES[None], "token_counts": COUNTS}
    | {"weights": ONES[:, :1], "alpha": ONES[:, 0]},
    "span_credit": TURNS | {"gaps": ONES, "token_counts": COUNTS, "advantages": ONES[:2, 0], "distance": ONES[:, 0]},
    "outcome_advantages": TURNS | {"rewards": ONES[:2, 0]},
}


@pytest.mark.parametrize(
    ("name", "fault", "shown"),
    [
        ("match_turns", {"lengths": [[4]]}, "one rollout"),
        ("match_turns", {"lengths": [[1, 2]]}, "3 turns"),
        ("match_turns", {"lengths": [1, 3]}, "[1, 3]"),
        ("match_turns", {"lengths": [[4, 0]]}, "[[4, 0]]"),
        ("match_turns", {"lengths": []}, "[]"),
        ("match_turns", {"lengths": [[10**5, 1]]}, "limit"),
        ("match_turns", {"teacher_embeddings": ONES * torch.nan}, "nan"),
        ("match_turns", {"student_valid": torch.ones(3)}, "(3,)"),
        ("match_turns", {"gamma": 1.0}, "1.0"),
        ("match_turns", {"alpha_max": 1.5}, "1.5"),
        ("match_turns", {"tau_match": 0}, "0"),
        ("match_turns", {"top_k": None}, "None"),
        ("rectify_gaps", {"cross_logprobs": ONES}, "(4, 3)"),
        ("rectify_gaps", {"token_counts": COUNTS + 1}, "4 or more"),
        ("rectify_gaps", {"aggregation": "mean"}, "'mean'"),
        ("span_credit", {"token_counts": COUNTS - 1}, "turn 1 has 0"),
        ("span_credit", {"gaps": torch.ones(9)}, "(9,)"),
        ("span_credit", {"gaps": ONES * torch.inf}, "inf"),
        ("span_credit", {"gaps": ONES * torch.inf, "advantages": torch.zeros(2), "allocation": "token"}, "nan"),
        ("span_credit", {"advantages": ONES[:, 0]}, "(4,)"),
        ("span_credit", {"advantages": ONES[:2, 0] * torch.nan}, "nan"),
        ("span_credit", {"distance": None}, "None"),
        ("span_credit", {"max_span": 2}, "2"),
        ("span_credit", {"density_max": 0.9}, "0.9"),
        ("span_credit", {"eta": 2}, "2"),
        ("span_credit", {"eta": 0.3, "allocation": "token"}, "0.3"),
        ("outcome_advantages", {"rewards": torch.tensor([1, torch.nan])}, "nan"),
        ("outcome_advantages", {"scope": "task"}, "'task'"),
    ],
)
def test_the_error_names_the_argument_and_the_value(name, fault, shown):
    assert_refused(getattr(opdkern, name), SOUND[name], fault, shown)
