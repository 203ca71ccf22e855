"""Numbers recorded from verl, TRL and the Coach paper's release, through the public functions."""

import pytest
import torch
from recorded import load_cases

import opdkern
from opdkern.ops import reference

RECORDED = load_cases("objectives.json")
# verl logs these beside its top-k loss. We give the clamped sum instead, and never look for the student's own top k.
NOT_OFFERED = ("raw", "overlap_count")


def aggregation(mask, aggregation="token-mean", dp_size=1, global_tokens=None, global_sequences=None, horizon=None):
    """verl's five aggregations, as a reduction and a normaliser."""
    sequences = global_sequences or mask.any(-1).sum().item()
    reduction, count = {
        "token-mean": ("token_mean", global_tokens),
        "token-sum": ("token_mean", 1),
        "seq-mean-token-sum": ("token_mean", sequences),
        "seq-mean-token-mean": ("sequence_mean", global_sequences),
        "seq-mean-token-sum-norm": ("token_mean", sequences * (horizon or mask.shape[-1])),
    }[aggregation]
    if aggregation == "token-sum" and dp_size == 1:
        return {"mask": mask, "reduction": "sum"}
    return {"mask": mask, "reduction": reduction, "normalizer": None if count is None else count / dp_size}


def identity(logits):
    return torch.eye(logits.shape[-1], dtype=logits.dtype, device=logits.device)


def with_logprobs(logprobs):
    """States, a head and tokens that have these log-probs, and are differentiable by them."""
    logits = torch.stack([logprobs, torch.log(-torch.expm1(logprobs))], -1)
    return logits, identity(logits), torch.zeros_like(logprobs, dtype=torch.long)


def gradient(loss, tensor):
    return torch.autograd.grad(loss.sum(), tensor)[0]


def kl_estimator(x, estimator):
    logprobs = x["student_logp"]
    # Moved by the round trip through logits, so that a gap of exactly zero stays zero.
    teacher = opdkern.linear_logprobs(*with_logprobs(logprobs)) - (logprobs - x["teacher_logp"])
    penalty = {"ref_logprobs": teacher, "kl_coef": 1.0, "kl_estimator": estimator, "reduction": "none"}
    values = opdkern.linear_policy_loss(*with_logprobs(logprobs), advantages=torch.zeros_like(logprobs), **penalty)
    return {"per_token": values, "grad": gradient(values, logprobs)}


def aggregate(x, **params):
    values = x["values"]
    loss = opdkern.linear_token_loss(
        *with_logprobs(values - 5), lambda logprobs: logprobs + 5, **aggregation(x["mask"], **params)
    )
    return {"loss": loss, "grad": gradient(loss, values)}


def ppo_loss(x, eps_low, eps_high, dual_clip, use_is_weights, **params):
    loss, stats = opdkern.linear_policy_loss(
        *with_logprobs(x["logp"]),
        advantages=x["advantage"],
        old_logprobs=x["old_logp"],
        clip=(eps_low, eps_high),
        dual_clip=dual_clip,
        importance_weights=x["is_weights"] if use_is_weights else None,
        return_stats=True,
        **aggregation(x["mask"], **params),
    )
    return {"loss": loss, "grad": gradient(loss, x["logp"]), **stats}


def rollout_weights(x, **params):
    return {"weights": opdkern.rollout_weights(x["old_logp"], x["rollout_logp"], mask=x["mask"], **params)}


def grpo_advantage(x, **params):
    return {"advantage": opdkern.group_advantages(x["reward"], x["group"], **params)[:, None] * x["mask"]}


def _opd(x, on_policy, aggregation_name, **options):
    logits, tokens = x["student_logits"], x["tokens"]
    teacher = opdkern.linear_logprobs(x["teacher_logits"], identity(logits), tokens)
    options |= {"old_logprobs": None if on_policy else x["old_logp"], **aggregation(x["mask"], aggregation_name)}
    loss = opdkern.linear_opd_loss(logits, identity(logits), tokens, teacher_logprobs=teacher, **options)
    return (
        {"loss": loss, "grad": gradient(loss, logits)},
        opdkern.linear_logprobs(logits, identity(logits), tokens),
        teacher,
    )


def sampled_token_opd(x, loss_clamp, on_policy, aggregation, **options):
    clamp = {"regulation": "clip", "bounds": (-loss_clamp, loss_clamp)} if loss_clamp else {}
    return _opd(x, on_policy, aggregation, **options, **clamp)[0]


def regulated_opd(x, regulation, on_policy, aggregation, c_min=-10, c_max=10):
    options = {"regulation": regulation, "bounds": (c_min, c_max)}
    results, *logprobs = _opd(x, on_policy, aggregation, **options)
    return results | {"advantage": opdkern.opd_advantages(*logprobs, **options)}


def _on_logits(x, reduced, **options):
    pair = x["student_logits"], x["teacher_logits"]
    loss, values = (
        opdkern.divergence(*pair, **options, **reduced),
        opdkern.divergence(*pair, **options, reduction="none"),
    )
    # The recorded numbers also vouch for the reference that the other tests compare with.
    plain = reference.divergence(*(logits.double() for logits in pair), **options)
    torch.testing.assert_close(plain, values.double(), rtol=0, atol=1e-9 if loss.dtype == torch.float64 else 1e-4)
    return {"per_token": values, "loss": loss, "grad": gradient(loss, pair[0])}


def student_topk_reverse_kl(x, k, renormalize, **params):
    return _on_logits(x, aggregation(x["mask"], **params), top_k=k, renormalize=renormalize)


def teacher_topk_forward_kl(x, k, logp_floor, loss_clamp, **params):
    logits, (logprobs, ids) = x["student_logits"], x["teacher_logits"].log_softmax(-1).topk(k)
    inputs = logits, identity(logits), ids, logprobs
    options = {"kind": "forward_kl", "tail": "cut", "logprob_floor": logp_floor, "max_loss": loss_clamp}
    loss = opdkern.linear_top_k_divergence(*inputs, **options, **aggregation(x["mask"], **params))
    stats = opdkern.linear_top_k_divergence(*inputs, **options, return_stats=True)[1]
    return {"loss": loss, "grad": gradient(loss, logits), **stats}


def generalized_jsd(x, beta, temperature, **params):
    return _on_logits(x, aggregation(x["mask"], **params), kind="jsd", beta=beta, temperature=temperature)


def linear_full_divergence(x, jsd_beta, temperature):
    inputs = [x[name] for name in ("student_hidden", "student_weight", "teacher_hidden", "teacher_weight")]
    options = {"kind": "reverse_kl" if jsd_beta is None else "jsd", "beta": jsd_beta, "temperature": temperature}
    loss = opdkern.linear_divergence(*inputs, mask=x["mask"], **options)
    hidden, weight = torch.autograd.grad(loss, inputs[:2])
    values = opdkern.linear_divergence(*inputs, reduction="none", **options)
    return {"per_token": values, "loss": loss, "grad_hidden": hidden, "grad_weight": weight}


def run(case, device, dtype, tolerance):
    inputs = {}
    for name, values in RECORDED["inputs"][case["inputs"]].items():
        whole = name in ("mask", "tokens", "group")
        inputs[name] = torch.tensor(
            values, dtype=torch.long if whole else dtype, device=device, requires_grad=not whole
        )
    results = globals()[case["formula"]](inputs, **case["params"])
    for name, values in case["expected"].items():
        if case["formula"] == "teacher_topk_forward_kl" and name in NOT_OFFERED:
            continue
        want = torch.tensor(values, dtype=torch.float64)
        torch.testing.assert_close(
            results[name].cpu().double(),
            want,
            rtol=tolerance,
            atol=tolerance,
            msg=lambda text, name=name: f"{name}: {text}",
        )


every_case = pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["id"])


@pytest.mark.cases
@every_case
def test_in_fp64(case):
    run(case, "cpu", torch.float64, case["tolerance"])


@pytest.mark.cases
@every_case
def test_in_fp32_on_each_back_end(device, case):
    run(case, device, torch.float32, 2e-5)
