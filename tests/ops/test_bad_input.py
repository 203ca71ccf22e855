import re

import pytest
import torch
from oracle import assert_refused, peaked

import opdkern
from opdkern import Head

HIDDEN, WEIGHT, TOKENS, VALUES = torch.ones(2, 3, 8), torch.ones(20, 8), torch.ones(2, 3).long(), torch.ones(2, 3)
STUDENT = {"hidden": HIDDEN, "head": WEIGHT}
LISTED = {"teacher_ids": torch.arange(4).expand(2, 3, 4), "teacher_logprobs": torch.full((2, 3, 4), -2.0)}
SOUND = {
    "linear_top_k_divergence": STUDENT | LISTED,
    "linear_divergence": STUDENT | {"teacher_hidden": HIDDEN, "teacher_head": WEIGHT},
    "divergence": {"logits": HIDDEN, "teacher_logits": HIDDEN},
    "linear_logprobs": STUDENT | {"tokens": TOKENS},
    "linear_token_loss": STUDENT | {"tokens": TOKENS, "objective": torch.neg},
    "linear_policy_loss": STUDENT | {"tokens": TOKENS, "advantages": VALUES},
    "linear_opd_loss": STUDENT | {"tokens": TOKENS, "teacher_logprobs": VALUES},
    "opd_advantages": {"logprobs": VALUES, "teacher_logprobs": VALUES},
    "group_advantages": {"rewards": VALUES[0], "groups": TOKENS[0]},
    "rollout_weights": {"old_logprobs": VALUES, "sampler_logprobs": VALUES},
    "Head": {"weight": WEIGHT},
}
# The function, what is wrong, and what the error must show besides the first argument's name.
FAULTS = [
    ("linear_divergence", {"head": torch.ones(20, 9)}, "(20, 9)"),
    ("linear_divergence", {"head": torch.ones(0, 8)}, "(0, 8)"),
    ("linear_divergence", {"head": torch.nn.Linear(8, 20)}, "Linear"),
    ("linear_divergence", {"head": Head(WEIGHT, torch.ones(19))}, "(19,)"),
    ("linear_divergence", {"head": Head(WEIGHT, vocab_size=21)}, "21"),
    ("linear_divergence", {"head": WEIGHT.to(torch.int8)}, "int8"),
    ("linear_divergence", {"head": WEIGHT.to_sparse()}, "sparse"),
    ("linear_divergence", {"hidden": HIDDEN.numpy()}, "ndarray"),
    ("linear_divergence", {"teacher_head": torch.ones(24, 8)}, "24"),
    ("linear_divergence", {"teacher_head": WEIGHT.to("meta")}, "meta"),
    ("linear_divergence", {"teacher_hidden": HIDDEN.to("meta")}, "meta"),
    ("linear_divergence", {"teacher_hidden": torch.ones(3, 2, 8)}, "(3, 2, 8)"),
    ("linear_divergence", {"kind": "kl"}, "'kl'"),
    ("linear_divergence", {"beta": 0.3}, "0.3"),
    ("linear_divergence", {"beta": 1.5, "kind": "jsd"}, "1.5"),
    ("linear_divergence", {"temperature": 0}, "0"),
    ("linear_divergence", {"temperature": float("nan")}, "nan"),
    ("linear_divergence", {"temperature": "1"}, "'1'"),
    ("linear_divergence", {"top_k": 0}, "0"),
    ("linear_divergence", {"renormalize": True}, "top_k"),
    ("linear_divergence", {"mask": torch.ones(2, 4)}, "(2, 4)"),
    ("linear_divergence", {"mask": VALUES / 2}, "0.5"),
    ("linear_divergence", {"weights": torch.ones(3)}, "(3,)"),
    ("linear_divergence", {"reduction": "mean"}, "'mean'"),
    ("linear_divergence", {"normalizer": -1}, "-1"),
    ("linear_divergence", {"normalizer": torch.ones(2)}, "(2,)"),
    ("linear_divergence", {"normalizer": 5, "reduction": "sum"}, "5"),
    ("linear_divergence", {"max_workspace": 100}, "100"),
    ("linear_divergence", {"max_workspace": "1GB"}, "1GB"),
    ("linear_divergence", {"approximate": True, "kind": "jsd"}, "reverse_kl"),
    ("linear_divergence", {"approximate": True, "top_k": 3}, "whole vocabulary"),
    ("linear_divergence", {"approximate": True, "reduction": "none"}, "weights="),
    ("linear_divergence", {"tokens": TOKENS}, "return_stats"),
    ("linear_divergence", {"tokens": TOKENS * 20, "return_stats": True}, "20"),
    ("linear_top_k_divergence", {"teacher_ids": LISTED["teacher_ids"] + 17}, "20"),
    ("linear_top_k_divergence", {"teacher_ids": LISTED["teacher_ids"].clamp(min=1)}, "1 twice"),
    ("linear_top_k_divergence", {"teacher_ids": LISTED["teacher_logprobs"]}, "float32"),
    ("linear_top_k_divergence", {"teacher_ids": TOKENS}, "(2, 3)"),
    ("linear_top_k_divergence", {"teacher_logprobs": torch.zeros(2, 3, 4)}, "got 4"),
    ("linear_top_k_divergence", {"tail": "drop"}, "'drop'"),
    ("linear_top_k_divergence", {"tail": "cut"}, "'reverse_kl'"),
    ("linear_top_k_divergence", {"logprob_floor": -10}, "-10"),
    ("linear_top_k_divergence", {"max_loss": 0, "tail": "cut", "kind": "forward_kl"}, "0"),
    ("divergence", {"teacher_logits": torch.ones(2, 3, 9)}, "(2, 3, 9)"),
    ("linear_logprobs", {"tokens": VALUES}, "float32"),
    ("linear_logprobs", {"tokens": TOKENS[:, 1:]}, "(2, 2)"),
    ("linear_token_loss", {"objective": torch.sum}, "()"),
    ("linear_token_loss", {"objective": "nll"}, "str"),
    ("linear_policy_loss", {"max_importance": 3.0}, "sampler_logprobs"),
    ("linear_policy_loss", {"advantages": torch.ones(3)}, "(3,)"),
    ("linear_policy_loss", {"old_logprobs": torch.ones(2, 1)}, "(2, 1)"),
    ("linear_policy_loss", {"clip": -0.2}, "-0.2"),
    ("linear_policy_loss", {"clip": (1, 2, 3)}, "(1, 2, 3)"),
    ("linear_policy_loss", {"dual_clip": 0.5}, "0.5"),
    ("linear_policy_loss", {"kl_coef": 0.1}, "ref_logprobs"),
    ("linear_policy_loss", {"kl_estimator": "k2"}, "ref_logprobs"),
    ("linear_policy_loss", {"kl_estimator": "k4"}, "'k4'"),
    ("linear_opd_loss", {"teacher_logprobs": None}, "None"),
    ("linear_opd_loss", {"regulation": "log"}, "'log'"),
    ("linear_opd_loss", {"bounds": (-1, 1)}, "(-1, 1)"),
    ("linear_opd_loss", {"bounds": (1, 2), "regulation": "clip"}, "(1, 2)"),
    ("linear_opd_loss", {"policy_gradient": False}, "k1"),
    ("linear_opd_loss", {"old_logprobs": VALUES, "policy_gradient": False, "estimator": "k3"}, "policy_gradient"),
    ("opd_advantages", {"teacher_logprobs": VALUES.T}, "(3, 2)"),
    ("opd_advantages", {"mask": VALUES[0]}, "(3,)"),
    ("group_advantages", {"groups": TOKENS}, "(2, 3)"),
    ("rollout_weights", {"level": "turn"}, "'turn'"),
    ("rollout_weights", {"lower": 3.0}, "3.0"),
    ("Head", {"scale": -1.0}, "-1.0"),
    ("Head", {"softcap": 0}, "0"),
    ("Head", {"vocab_size": 2.5}, "2.5"),
]


@pytest.mark.parametrize(("name", "fault", "shown"), FAULTS)
def test_the_error_names_the_argument_and_the_value(name, fault, shown):
    assert_refused(getattr(opdkern, name), SOUND[name], fault, shown)


@pytest.mark.parametrize("token", [-100, 301, 2**40])
def test_a_token_out_of_range(device, token):
    pair = peaked(device)
    pair.tokens[1, 1] = token
    with pytest.raises(ValueError, match=rf"tokens must be in \[0, 301\); got {token}"):
        opdkern.linear_logprobs(pair.hidden, pair.head, pair.tokens)
    with pytest.raises(ValueError, match=f"got {token}"):
        opdkern.linear_token_loss(pair.hidden, pair.head, pair.tokens, torch.neg)


@pytest.mark.parametrize("top_k", [None, 5])
def test_the_workspace_that_the_error_asks_for_is_enough(device, top_k):
    pair = peaked(device, shape=(2,), dtype=torch.bfloat16)
    inputs = pair.hidden, pair.head, pair.teacher_hidden, pair.teacher_head
    with pytest.raises(ValueError, match="at least") as raised:
        opdkern.linear_divergence(*inputs, top_k=top_k, max_workspace=1)
    enough = int(re.search(r"at least (\d+)", str(raised.value))[1])
    opdkern.linear_divergence(*inputs, top_k=top_k, max_workspace=enough).backward()


@pytest.mark.parametrize("variable", ["OPDKERN_BACKEND", "OPDKERN_CPU"])
def test_a_mistyped_back_end(monkeypatch, variable):
    monkeypatch.setenv(variable, "fast")
    with pytest.raises(ValueError, match=f"{variable} must be one of .*'fast'"):
        opdkern.divergence(HIDDEN, HIDDEN)


def test_numbers_as_users_write_them():
    inputs = SOUND["linear_divergence"] | {"hidden": torch.randn(2, 3, 8), "head": torch.randn(20, 8)}
    count = TOKENS.numpy().sum()
    assert opdkern.linear_divergence(**inputs, normalizer=count, max_workspace=1e9) == opdkern.linear_divergence(
        **inputs
    )
