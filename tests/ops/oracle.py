"""Peaked inputs, and comparison with the plain PyTorch reference in fp64, by relative error."""

import dataclasses
import re

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import opdkern
from opdkern import Head
from opdkern.ops import reference

KINDS = ["reverse_kl", "forward_kl", "jsd"]
LOSSES = [*KINDS, "top_k", "tokens"]
every_loss = pytest.mark.parametrize("loss", LOSSES)
every_kind = pytest.mark.parametrize("kind", KINDS)
both_schedules = pytest.mark.parametrize("reduction", ["sum", "none"])

# bf16 rounds the logit gradient and the result, 0.17% each on average. Logits rounded to bf16 would give about 4%.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-5, torch.bfloat16: 5e-3, torch.float16: 1e-3}


quick = settings(
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
seeds = st.integers(0, 2**16)


def error(got, want):
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    assert got.shape == want.shape
    assert want.norm() > 0
    return ((got - want).norm() / want.norm()).item()


def interpreted(device):
    return device.type == "cpu" and opdkern.kernels.select(device, torch.float32).name == "triton"


@dataclasses.dataclass
class Pair:
    hidden: torch.Tensor
    weight: torch.Tensor
    teacher_hidden: torch.Tensor
    teacher_weight: torch.Tensor
    tokens: torch.Tensor
    bias: torch.Tensor | None = None
    head_options: dict = dataclasses.field(default_factory=dict)
    teacher_head_options: dict = dataclasses.field(default_factory=dict)

    @property
    def head(self):
        return Head(self.weight, self.bias, **self.head_options)

    @property
    def teacher_head(self):
        return Head(self.teacher_weight, **self.teacher_head_options)

    @property
    def trainable(self):
        return [x for x in (self.hidden, self.weight, self.bias) if x is not None and x.requires_grad]

    def map(self, function):
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return dataclasses.replace(self, **{name: function(value) for name, value in tensors.items()})

    def double(self):
        return self.map(lambda x: x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x)

    def logits(self):
        return reference.logits(self.hidden, self.head), reference.logits(self.teacher_hidden, self.teacher_head)


def peaked(device, shape=(2, 3), vocab=301, width=16, dtype=torch.float32, bias=False, spread=4.0, noise=0.3):
    """Logits in the tens, a teacher of another width that is correlated with the student, and sampled tokens."""
    hidden, weight = torch.randn(*shape, width) * spread, torch.randn(vocab, width) / width**0.5
    # As in SmolLM2's head, the rows share a component about as long as the part in which they differ.
    hidden[..., 0], weight[:, 0] = 15.0, 1.0
    teacher_hidden = torch.cat([hidden, torch.randn(*shape, 3) * noise], -1)
    teacher_weight = torch.cat([weight + noise * torch.randn_like(weight) / width**0.5, torch.randn(vocab, 3)], -1)
    tokens = torch.distributions.Categorical(logits=hidden @ weight.T / 2).sample()
    pair = Pair(hidden, weight, teacher_hidden, teacher_weight, tokens, torch.randn(vocab) if bias else None)
    pair = pair.map(lambda x: x.to(device, dtype if x.is_floating_point() else x.dtype))
    for tensor in (pair.hidden, pair.weight, pair.bias):
        if tensor is not None:
            tensor.requires_grad_()
    return pair


def from_logits(logits, teacher_logits, tokens=None):
    """A pair with exactly these logits: each head is the identity."""
    identity = torch.eye(logits.shape[-1], device=logits.device)
    tokens = logits.argmax(-1) if tokens is None else tokens
    return Pair(logits.clone().requires_grad_(), identity.clone().requires_grad_(), teacher_logits, identity, tokens)


def _token_objective(logprobs, entropy):
    return -logprobs + 0.3 * entropy


def _divergence_options(loss):
    return {"top_k": 5} if loss == "top_k" else {"kind": loss}


def fused(loss, pair, **options):
    if loss == "tokens":
        inputs = pair.hidden, pair.head, pair.tokens, _token_objective
        return opdkern.linear_token_loss(*inputs, with_entropy=True, **options)
    inputs = pair.hidden, pair.head, pair.teacher_hidden, pair.teacher_head
    return opdkern.linear_divergence(*inputs, **_divergence_options(loss) | options)


def per_token(loss, pair, **options):
    logits, teacher_logits = pair.logits()
    if loss == "tokens":
        return _token_objective(*reference.logprobs(logits, pair.tokens, **options))
    return reference.divergence(logits, teacher_logits, **_divergence_options(loss) | options)


def assert_same(got, pair, want, exact, tolerance):
    """Compares two losses and all their gradients."""
    assert error(got, want) < tolerance
    gradients = torch.autograd.grad(got.sum(), pair.trainable)
    for gradient, wanted in zip(gradients, torch.autograd.grad(want.sum(), exact.trainable), strict=True):
        assert error(gradient, wanted) < tolerance


def check(loss, pair, tolerance=None, reduction="sum", mask=None, weights=None, max_workspace=None, **options):
    got = fused(loss, pair, reduction=reduction, mask=mask, weights=weights, max_workspace=max_workspace, **options)
    exact = pair.double()
    want = per_token(loss, exact, **options)
    for factor in (mask, weights):
        want = want if factor is None else want * factor
    want = want.sum() if reduction == "sum" else want
    assert_same(got, pair, want, exact, tolerance or TOLERANCE[pair.hidden.dtype])


def assert_refused(function, sound, fault, shown):
    """The error must name the first faulty argument, and show this."""
    function(**sound)
    with pytest.raises((ValueError, TypeError), match=re.escape(shown)) as raised:
        function(**sound | fault)
    assert next(iter(fault)) in str(raised.value)
