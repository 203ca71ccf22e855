"""Divergences between a student's and a teacher's next-token distributions."""

from typing import Any, Literal

import torch
from torch import Tensor

from opdkern.kernels.interface import KINDS, MAX_VOCAB
from opdkern.ops import checks
from opdkern.ops.engine import schedules
from opdkern.ops.engine.problem import Operands, Spec
from opdkern.ops.head import Head
from opdkern.ops.inputs import Model, checked_ids, problem, projected_model
from opdkern.ops.reduction import Reducer, Reduction, named_outputs

Kind = Literal["reverse_kl", "forward_kl", "jsd"]


def linear_divergence(
    hidden: Tensor,
    head: Head | Tensor,
    teacher_hidden: Tensor,
    teacher_head: Head | Tensor,
    *,
    kind: Kind = "reverse_kl",
    beta: float | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    renormalize: bool = False,
    approximate: bool = False,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: Reduction = "token_mean",
    normalizer: float | Tensor | None = None,
    max_workspace: int | None = None,
    return_stats: bool = False,
    tokens: Tensor | None = None,
) -> Any:
    """The divergence of two models from their hidden states ([..., width]), without storing their logits.

    With p the student and q the teacher, both at `temperature`, `kind` is "reverse_kl", KL(p || q); "forward_kl",
    KL(q || p); or "jsd", beta KL(q || m) + (1 - beta) KL(p || m) with m = beta q + (1 - beta) p; beta defaults to 0.5.
    That formula fades to zero at both ends, so beta=0 itself means the forward KL and beta=1 the reverse KL.
    `top_k` sums over the student's k likeliest tokens only, and `renormalize` first rescales both models to them.
    `approximate` trains the reverse KL on a random sample of the vocabulary, on a CPU. The teacher gets no gradient.

    Returns the loss, and with `return_stats` also a dict of per-token "divergence" and "entropy" (the student's), and
    with `top_k` "student_mass" and "teacher_mass". Given `tokens`, it also has their "logprobs" and "teacher_logprobs".
    With `approximate` it has the "kept_share" of the vocabulary, which is 1 where the call was exact after all.
    docs/losses.md describes the options that all losses share.
    """
    student = projected_model("", hidden, head, temperature)
    teacher = projected_model("teacher_", teacher_hidden, teacher_head, temperature, hidden.device)
    if hidden.shape[:-1] != teacher_hidden.shape[:-1]:
        raise ValueError(
            "hidden and teacher_hidden must cover the same tokens; "
            f"got shapes {tuple(hidden.shape)} and {tuple(teacher_hidden.shape)}"
        )
    if student.vocab != teacher.vocab:
        raise ValueError(
            f"head has a vocabulary of {student.vocab} and teacher_head one of {teacher.vocab}. If they share a "
            "tokenizer and differ only in padding, give both Heads vocab_size=len(tokenizer)"
        )
    options = kind, beta, top_k, renormalize, mask, weights, reduction, normalizer, max_workspace, return_stats
    return _divergence(student, teacher, *options, tokens, approximate)


def divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    *,
    kind: Kind = "reverse_kl",
    beta: float | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    renormalize: bool = False,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: Reduction = "token_mean",
    normalizer: float | Tensor | None = None,
    max_workspace: int | None = None,
    return_stats: bool = False,
) -> Any:
    """`linear_divergence` for callers who already hold logits ([..., vocabulary])."""
    scale = 1 / checks.number("temperature", temperature, 0, above=True)
    checks.floats("logits", logits)
    checks.floats("teacher_logits", teacher_logits, logits.device)
    if logits.shape != teacher_logits.shape or not logits.dim() or not 0 < logits.shape[-1] <= MAX_VOCAB:
        raise ValueError(
            f"logits and teacher_logits must have one shape, [..., vocabulary], with a vocabulary of 1 to {MAX_VOCAB}; "
            f"got {tuple(logits.shape)} and {tuple(teacher_logits.shape)}"
        )
    student, teacher = (Model(x, None, None, x.shape[-1], x.dtype, scale, 0.0) for x in (logits, teacher_logits))
    options = kind, beta, top_k, renormalize, mask, weights, reduction, normalizer, max_workspace, return_stats
    return _divergence(student, teacher, *options)


def kind_and_beta(kind: str, beta: float | None) -> tuple[str, float]:
    checks.choice("kind", kind, KINDS)
    if kind != "jsd":
        checks.unused("beta", beta, None, 'kind="jsd"')
    beta = 0.5 if beta is None else checks.number("beta", beta, 0, 1)
    return "forward_kl" if beta == 0 else "reverse_kl" if beta == 1 else kind, beta


def _divergence(
    student: Model,
    teacher: Model,
    kind: str,
    beta: float | None,
    top_k: int | None,
    renormalize: bool,
    mask: Tensor | None,
    weights: Tensor | None,
    reduction: Reduction,
    normalizer: float | Tensor | None,
    max_workspace: int | None,
    return_stats: bool,
    tokens: Tensor | None = None,
    approximate: bool = False,
) -> Any:
    kind, beta = kind_and_beta(kind, beta)
    checks.count("top_k", top_k)
    if top_k is None:
        checks.unused("renormalize", renormalize, False, "top_k")
    operands, spec = problem(student, mask, max_workspace)
    operands = operands._replace(
        teacher_hidden=teacher.states, teacher_weight=teacher.weight, teacher_bias=teacher.bias
    )
    spec = spec._replace(
        kind=kind,
        teacher_dtype=teacher.dtype,
        teacher_scale=teacher.scale,
        teacher_cap=teacher.cap,
        beta=beta,
        top_k=None if top_k is None else min(top_k, spec.vocab),
        renormalize=bool(renormalize),
    )
    reducer = Reducer(operands, spec, weights, reduction, normalizer)
    if kind != "reverse_kl" or top_k is not None:
        checks.unused("approximate", approximate, False, 'kind="reverse_kl" over the whole vocabulary')
    if not reducer.is_scalar:
        checks.unused(
            "approximate", approximate, False, "a reduction to one number; pass per-token factors as weights="
        )
    if approximate and schedules.suits_sampling(operands, spec):
        operands, spec = operands._replace(seed=torch.randint(2**62, (), device="cpu")), spec._replace(sampled=True)
    result = reduced(operands, spec, reducer, return_stats, tokens)
    if approximate and return_stats and not spec.sampled:
        result[1]["kept_share"] = reducer.scored.to(reducer.dtype)
    return result


def reduced(operands: Operands, spec: Spec, reducer: Reducer, return_stats: bool, tokens: Tensor | None) -> Any:
    """Runs any divergence on the schedule that suits it."""
    if tokens is not None:
        if not return_stats:
            raise ValueError("tokens only adds to the statistics, so it needs return_stats=True")
        operands, spec = operands._replace(tokens=checked_ids(tokens, operands.hidden)), spec._replace(at_tokens=True)
    if reducer.is_scalar and schedules.suits_single_pass(operands, spec):
        outputs, gradient_carrier = schedules.single_pass(operands, spec, reducer.factors.reshape(-1, 1))
        loss = reducer(outputs[:, 0].reshape(reducer.shape)) + gradient_carrier
    else:
        outputs = schedules.recomputed(operands, spec)
        loss = reducer(outputs[:, 0].reshape(reducer.shape))
    return (loss, named_outputs(outputs.detach(), spec, reducer.shape)) if return_stats else loss
