import pytest
import torch
from oracle import TOLERANCE, error, fused, peaked
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import opdkern
from opdkern.ops.engine import library
from opdkern.ops.engine.problem import Needs, Operands, Spec
from opdkern.ops.engine.results import Scored

CALLS = {
    "reverse_kl": lambda pair, mask: fused("reverse_kl", pair, mask=mask, temperature=0.8, normalizer=mask.numel()),
    "jsd_per_token": lambda pair, mask: fused("jsd", pair, mask=mask, reduction="none", beta=0.3),
    "top_k": lambda pair, mask: fused("top_k", pair, mask=mask, reduction="sequence_mean", return_stats=True)[0],
    "teacher_top_k": lambda pair, mask: opdkern.linear_top_k_divergence(
        pair.hidden, pair.head, *reversed(pair.logits()[1].log_softmax(-1).topk(4)), mask=mask
    ),
    "objective": lambda pair, mask: fused("tokens", pair, mask=mask, max_workspace=1 << 20),
    "logits": lambda pair, mask: opdkern.divergence(*pair.logits(), mask=mask),
    "policy": lambda pair, mask: opdkern.nn.LinearPolicyLoss(entropy_coef=0.1, clip=(0.2, 0.3), return_stats=True)(
        pair.hidden, pair.head, pair.tokens, advantages=pair.teacher_hidden[:, 0, 1], mask=mask
    )[0],
    "opd": lambda pair, mask: opdkern.linear_opd_loss(
        pair.hidden,
        pair.head,
        pair.tokens,
        teacher_logprobs=opdkern.opd_advantages(pair.hidden[..., 1], pair.hidden[..., 2], mask=mask, return_stats=True)[
            0
        ],
        regulation="clip",
        bounds=(-2, 1),
        sampler_logprobs=-pair.hidden[..., 3].abs(),
        mask=mask,
    ),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compare(call, compiled, device, length, dtype=torch.float32):
    pair = peaked(device, shape=(2, length), bias=True, width=8)
    mask = torch.rand(2, length, device=device) > 0.3
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        got, want = compiled(pair, mask), call(pair, mask)
    assert error(got, want) < TOLERANCE[torch.float32]
    gradients = (torch.autograd.grad(loss.sum(), pair.trainable) for loss in (got, want))
    assert max(map(error, *gradients)) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_every_length(best_device, name):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(CALLS[name], backend=counter, fullgraph=True)
    # The first length is compiled as a constant and the second as a symbol. The last holds the head's gradient.
    for length in (3, 5, 4, 40):
        compare(CALLS[name], compiled, best_device, length)
    assert counter.frame_count == 2


@pytest.mark.parametrize("name", ["reverse_kl", "opd"])
def test_every_back_end_traces(device, name):
    compare(CALLS[name], torch.compile(CALLS[name], backend="aot_eager", fullgraph=True), device, 3, torch.bfloat16)


@pytest.mark.parametrize("name", ["reverse_kl", "opd"])
def test_inductor_with_dynamic_shapes_under_autocast(best_device, name):
    compiled = torch.compile(CALLS[name], fullgraph=True, dynamic=True)
    for length in (3, 40):
        compare(CALLS[name], compiled, best_device, length, torch.bfloat16)


@pytest.mark.parametrize("single_pass", [False, True])
def test_registration(best_device, single_pass):
    pair = peaked(best_device, bias=True, dtype=torch.bfloat16).map(torch.Tensor.detach)
    mask = torch.ones_like(pair.tokens)
    operands = Operands(pair.hidden, pair.weight, pair.bias, pair.teacher_hidden, pair.teacher_weight, mask=mask)
    common = *operands, *Spec(301, torch.bfloat16, 1.0, 0.0, None, "jsd", torch.bfloat16), *Needs(True, True, True)
    upstream = torch.rand(6, 2, device=best_device)
    arguments = *common, upstream if single_pass else None
    # The other checks compare whole outputs, and the engine leaves the padding of its buffers unwritten.
    torch.library.opcheck(library.score, arguments, test_utils=("test_schema", "test_faketensor"))
    scored = Scored(*library.score(*arguments))
    if single_pass:
        scored.head_store.nan_to_num_()
        torch.library.opcheck(library.finish, (*common, *scored[1:3], *scored[4:], upstream[0, 0], False))
    else:
        torch.library.opcheck(library.recompute, (*common, *scored[1:4], upstream))
    torch.library.opcheck(
        torch.ops.opdkern.advantages, (upstream, upstream * 2, upstream > 0.5, "clip", -1.0, 0.5, True)
    )


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_traced_graph_computes_advantages_for_new_inputs(mode):
    graph = make_fx(lambda a, b: opdkern.opd_advantages(a, b), tracing_mode=mode)(torch.randn(2, 5), torch.randn(2, 5))
    logprobs, teacher_logprobs = torch.randn(2, 2, 5)
    assert torch.equal(graph(logprobs, teacher_logprobs), teacher_logprobs - logprobs)
