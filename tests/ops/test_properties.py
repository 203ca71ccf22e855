import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracle import KINDS, LOSSES, TOLERANCE, check, error, peaked, quick, seeds

import opdkern
from opdkern.ops.engine.sources import Projection, padded
from opdkern.ops.engine.top_k import top_ids


@quick
@given(
    seed=seeds,
    loss=st.sampled_from(LOSSES),
    rows=st.integers(2, 7),
    vocab=st.integers(8, 400),
    width=st.integers(2, 40),
    softcap=st.sampled_from([None, 25.0]),
    temperature=st.floats(0.7, 3),
    max_workspace=st.sampled_from([None, 30_000, 200_000]),
    reduction=st.sampled_from(["sum", "none"]),
)
def test_any_shape_and_schedule_matches_fp64(device, seed, loss, rows, vocab, width, softcap, **options):
    torch.manual_seed(seed)
    pair = peaked(device, (rows,), vocab, width, bias=bool(seed % 2), spread=2.0)
    pair.head_options = {"softcap": softcap}
    check(loss, pair, 1e-4, mask=torch.arange(rows, device=device) != seed % 8, **options)


@quick
@given(seed=seeds, kind=st.sampled_from(KINDS), vocab=st.integers(2, 300), spread=st.sampled_from([0.5, 4, 64]))
def test_laws_of_a_divergence(device, seed, kind, vocab, spread):
    torch.manual_seed(seed)
    # On a grid, so that shifting them is exact.
    logits, teacher_logits = (torch.randn(2, 2, vocab, device=device) * 64).round() / 64 * spread
    values = opdkern.divergence(logits.requires_grad_(), teacher_logits, kind=kind, reduction="none")
    (gradient,) = torch.autograd.grad(values.sum(), logits)
    assert (values >= 0).all()
    assert kind != "jsd" or (values <= math.log(2) * (1 + TOLERANCE[torch.float32])).all()
    assert (gradient.sum(-1).abs() <= 1e-5 * gradient.abs().sum(-1) + 1e-30).all()
    order, mirrored = torch.randperm(vocab), {"reverse_kl": "forward_kl", "forward_kl": "reverse_kl"}.get(kind, kind)
    moved = opdkern.divergence(teacher_logits[:, order] - 50, logits[:, order] + 3, kind=mirrored, reduction="none")
    torch.testing.assert_close(moved, values, rtol=1e-4, atol=1e-30)


@quick
@given(seed=seeds, width=st.integers(1, 3000), k=st.integers(1, 20))
def test_top_ids_are_torchs(seed, width, k):
    raw = torch.randn(3, width, generator=torch.manual_seed(seed))
    raw[0, -1] = 9
    k = min(k, width)
    assert torch.equal(top_ids(raw, k).sort().values, raw.topk(k).indices.sort().values)


sizes = st.sampled_from([1, 2, 5, 33, 64, 65, 130, 700, 1101])


def product_for(device, limit, precision):
    """A back end, and the types of its operands."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPDKERN_CPU", limit)
        backend = opdkern.kernels.select(device, torch.float32)
    return backend, backend.operand_dtype(precision), backend.weight_dtype(precision)


products = pytest.mark.parametrize("product", [("", torch.bfloat16), ("avx2", torch.bfloat16), ("avx2", torch.float32)])


@products
@settings(quick, max_examples=100)
@example(m=1, n=13, k=2, flips=(False, True), add=False, threads=1)  # these four keep b in place
@example(m=16, n=1101, k=130, flips=(False, True), add=True, threads=3)
@example(m=33, n=5, k=700, flips=(False, True), add=True, threads=2)
@example(m=64, n=700, k=64, flips=(False, True), add=False, threads=7)
@given(
    m=sizes,
    n=sizes,
    k=sizes,
    flips=st.tuples(st.booleans(), st.booleans()),
    add=st.booleans(),
    threads=st.integers(1, 7),
)
def test_the_product_at_any_edge_layout_and_thread_count(best_device, product, m, n, k, flips, add, threads):
    backend, dtype, weight_dtype = product_for(best_device, *product)

    def fenced(rows, columns, flip, dtype):
        """A matrix inside a border of NaN, which any stray read or write shows."""
        whole = torch.full(
            (columns + 2, rows + 2) if flip else (rows + 2, columns + 2), torch.nan, dtype=dtype, device=best_device
        )
        inner = whole[1:-1, 1:-1].normal_().add_(1)
        inner.masked_fill_(inner == 0, 1)  # a product of zero has no relative error
        return inner.T if flip else inner, whole

    (a, _), (b, _) = fenced(m, k, flips[0], dtype), fenced(k, n, flips[1], weight_dtype)
    out, whole = fenced(m, n, False, torch.float32)
    want = a.double() @ b.double() + (out if add else 0)
    if not add:
        out.fill_(torch.nan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        backend.matmul(a, b, out, add=add)
    assert error(out, want) < 1e-5
    assert whole.isnan().sum() == whole.numel() - m * n


@products
@settings(quick, max_examples=40)
@given(m=sizes, count=sizes, width=sizes, threads=st.integers(1, 7))
def test_products_at_chosen_rows_of_a_head(product, m, count, width, threads):
    backend, dtype, weight_dtype = product_for(torch.device("cpu"), *product)
    ids = torch.randperm(2 * count)[:count]
    hidden, gradient = (torch.randn(m, size).add_(1).to(dtype) for size in (width, count))
    # The rows that are not chosen hold NaN, which any stray read shows.
    weight, sums = (torch.full((2 * count, width), torch.nan, dtype=each) for each in (weight_dtype, torch.float32))
    weight[ids], sums[ids] = torch.randn(count, width).add_(1).to(weight_dtype), 1.0
    projection = Projection(backend, hidden, weight, None, weight_dtype, 1.0, 0.0)
    projection.buffer, combined = torch.empty(m * padded(count)), torch.empty(m, width)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        logits = projection.at_ids(hidden, ids).raw
        projection.combine(gradient, ids, combined)
        backend.add_product_at(gradient.T, hidden, sums, ids)
    assert error(logits, hidden.double() @ weight[ids].double().T) < 1e-5
    assert error(combined, gradient.double() @ weight[ids].double()) < 1e-5
    assert error(sums[ids], gradient.double().T @ hidden.double() + 1) < 1e-5
