"""A divergence from a teacher that only lists its likeliest tokens, as a served model does."""

from typing import Any, Literal

from torch import Tensor

from opdkern.ops import checks
from opdkern.ops.divergence import Kind, kind_and_beta, reduced
from opdkern.ops.head import Head
from opdkern.ops.inputs import problem, projected_model
from opdkern.ops.reduction import Reducer, Reduction


def linear_top_k_divergence(
    hidden: Tensor,
    head: Head | Tensor,
    teacher_ids: Tensor,
    teacher_logprobs: Tensor,
    *,
    kind: Kind = "reverse_kl",
    beta: float | None = None,
    tail: Literal["bucket", "cut"] = "bucket",
    logprob_floor: float | None = None,
    max_loss: float | None = None,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: Reduction = "token_mean",
    normalizer: float | Tensor | None = None,
    max_workspace: int | None = None,
    return_stats: bool = False,
    tokens: Tensor | None = None,
) -> Any:
    """`linear_divergence`, given k distinct ids for each token and the teacher's log-probs of them (both [..., k]).

    The log-probs are normalised over the whole vocabulary and used as they are: `temperature` is the student's alone.
    `tail="bucket"` counts each model's remaining mass as one more outcome. `tail="cut"` is verl's forward KL, which
    leaves it out: both models' log-probs are raised to `logprob_floor`, and a token's sum is kept in [0, `max_loss`].

    Returns the loss, and with `return_stats` also a dict of per-token "divergence", "entropy" (the student's),
    "student_mass" and "teacher_mass". Given `tokens`, it also has the student's "logprobs" of them.
    """
    student = projected_model("", hidden, head, temperature)
    checks.ids("teacher_ids", teacher_ids, hidden.device)
    checks.floats("teacher_logprobs", teacher_logprobs, hidden.device)
    shape = teacher_ids.shape
    if not shape or shape[:-1] != hidden.shape[:-1] or teacher_logprobs.shape != shape or not shape[-1]:
        raise ValueError(
            f"teacher_ids and teacher_logprobs must both have k > 0 entries for each of the {tuple(hidden.shape[:-1])} "
            f"tokens; got shapes {tuple(shape)} and {tuple(teacher_logprobs.shape)}"
        )
    kind, beta = kind_and_beta(kind, beta)  # type: ignore[assignment]
    checks.choice("tail", tail, ("bucket", "cut"))
    if tail == "bucket":
        checks.unused("logprob_floor", logprob_floor, None, 'tail="cut"')
        checks.unused("max_loss", max_loss, None, 'tail="cut"')
    elif kind != "forward_kl":
        raise ValueError(
            f"tail='cut' needs kind='forward_kl'; got {kind!r}, which a student could lower by leaving the ids"
        )

    operands, spec = problem(student, mask, max_workspace)
    operands = operands._replace(teacher_ids=teacher_ids, teacher_logprobs=teacher_logprobs)
    spec = spec._replace(
        kind=kind,
        beta=beta,
        top_k=int(shape[-1]),
        tail=tail,
        logprob_floor=None if logprob_floor is None else checks.number("logprob_floor", logprob_floor, high=0),
        max_loss=None if max_loss is None else checks.number("max_loss", max_loss, 0, above=True),
    )
    return reduced(operands, spec, Reducer(operands, spec, weights, reduction, normalizer), return_stats, tokens)
