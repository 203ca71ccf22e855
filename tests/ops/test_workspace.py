"""Memory, counted from the allocations of torch tensors. The benchmarks measure the whole process."""

import gc

import pytest
import torch
from oracle import fused, peaked
from torch.profiler import ProfilerActivity, profile

MB = 1 << 20


def peak_bytes(function, device):
    if device.type == "cuda":
        function()  # cuBLAS allocates its own workspace once
        gc.collect()  # or an earlier test's tensors, freed during the call, would hide its own
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        function()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


def workspace(loss, pair, **options):
    """The peak, less the gradients and the one fp32 copy of the hidden states."""

    def step():
        torch.autograd.grad(fused(loss, pair, **options), pair.trainable)

    results = sum(tensor.nbytes for tensor in pair.trainable) + 4 * pair.hidden.numel()
    return peak_bytes(step, pair.hidden.device) - results


@pytest.mark.parametrize("loss", ["reverse_kl", "top_k", "tokens"])
@pytest.mark.parametrize("budget", [4 * MB, 16 * MB], ids=["recompute", "single_pass"])
@pytest.mark.parametrize("precision", ["bf16", "autocast"])
@pytest.mark.parametrize("instruction_set", ["", "avx2"])
def test_max_workspace_holds(best_device, monkeypatch, loss, budget, precision, instruction_set):
    monkeypatch.setenv("OPDKERN_CPU", instruction_set)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    pair = peaked(best_device, (2, 300), 16_000, 64, dtype, bias=True)
    mask = torch.rand(2, 300, device=best_device) > 0.1
    with torch.autocast(best_device.type, torch.bfloat16, enabled=precision == "autocast"):
        assert budget / 8 < workspace(loss, pair, max_workspace=budget, mask=mask) <= budget


def test_ten_times_the_tokens_take_no_more_workspace(best_device):
    few, many = (workspace("reverse_kl", peaked(best_device, (n,), 4000, 32, torch.bfloat16)) for n in (1024, 10_240))
    assert many < 1.02 * few


def test_a_frozen_head_and_evaluation_hold_nothing_of_the_heads_size(best_device):
    pair = peaked(best_device, (8,), 20_000, 256)
    with torch.no_grad():
        assert peak_bytes(lambda: fused("reverse_kl", pair), best_device) < pair.weight.nbytes / 8
    pair.weight.requires_grad_(False)
    assert workspace("reverse_kl", pair) < pair.weight.nbytes / 8


def test_a_retained_graph_keeps_the_sum_that_backward_otherwise_gives_back(best_device):
    pair = peaked(best_device, (300,), 30_000, 64, torch.bfloat16)  # a sum of several huge pages
    loss = fused("reverse_kl", pair)
    first, last = (torch.autograd.grad(loss, pair.weight, retain_graph=retain)[0] for retain in (True, False))
    assert torch.equal(first, last)
