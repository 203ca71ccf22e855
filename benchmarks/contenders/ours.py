"""opdkern, through its public functions."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from benchmarks.losses import ADVANTAGE_BOUNDS, CLIP, OBJECTIVES, TOP_K, Forward
from benchmarks.states import Batch, as_sequences


def build(loss: str, max_workspace: int | None = None, approximate: bool = False, modules: bool = False) -> Forward:
    import opdkern

    api: Any = opdkern
    if modules:
        classes = (each for each in vars(opdkern.nn).values() if isinstance(each, type) and hasattr(each, "function"))
        api = SimpleNamespace(**{each.function.__name__: each() for each in classes})
    common: dict[str, Any] = {"max_workspace": max_workspace}
    regulated: dict[str, Any] = {"regulation": "clip", "bounds": ADVANTAGE_BOUNDS}

    def divergence(**options: Any) -> Forward:
        return lambda b: api.linear_divergence(
            b.hidden, b.weight, b.teacher_hidden, b.teacher_weight, **options, **common
        )

    def logprobs(b: Batch) -> Tensor:
        return OBJECTIVES["logprobs"](api.linear_logprobs(b.hidden, b.weight, b.tokens, **common), b).mean()

    def advantages(b: Batch) -> tuple[Tensor, ...]:
        values, stats = opdkern.opd_advantages(
            as_sequences(b.logprobs), as_sequences(b.teacher_logprobs), return_stats=True, **regulated
        )
        return values, stats["response_mean"], stats["raw_response_mean"], stats["clip_fraction"]

    forwards: dict[str, Forward] = {
        "reverse_kl": divergence(kind="reverse_kl", approximate=approximate),
        "forward_kl": divergence(kind="forward_kl"),
        "jsd": divergence(kind="jsd"),
        "top_k": divergence(top_k=TOP_K),
        "logits_kl": lambda b: api.divergence(b.logits, b.teacher_logits, **common),
        "logprobs": logprobs,
        "policy": lambda b: api.linear_policy_loss(
            b.hidden, b.weight, b.tokens, advantages=b.advantages, old_logprobs=b.old_logprobs, clip=CLIP, **common
        ),
        "opd": lambda b: api.linear_opd_loss(
            b.hidden, b.weight, b.tokens, teacher_logprobs=b.teacher_logprobs, **regulated, **common
        ),
        "opd_advantages": advantages,
    }
    return forwards[loss]
