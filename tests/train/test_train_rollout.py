from dataclasses import replace

import pytest
import torch
from tiny_models import CPU, END, FAMILIES, VOCAB, make_model, make_module, make_rollouts, own_token_logprobs
from torch.testing import assert_close

from opdkern.rollout import LanguageModel, LocalTeacher, TransformersSampler, pack
from opdkern.rollout.sampler import draw

PROMPTS = [rollout.prompt for rollout in make_rollouts()] * 3


def make_sampler(model, **overrides):
    settings = {"stop_ids": [END, 7, 8], "max_tokens": 10, "temperature": 1.0, "batch_size": 8}
    return TransformersSampler(model, **settings | overrides)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("budget", [1, 30], ids=["unpacked", "packed"])
def test_rollouts_score_as_in_the_models_own_forward(family, budget):
    model, rollouts = make_model(family), make_rollouts()
    for rollout, scores in zip(rollouts, LocalTeacher(model, budget).logprobs(rollouts, 0.7), strict=True):
        assert_close(scores.double(), own_token_logprobs(model.module, rollout, 0.7), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gemma2"])  # that one avoids sdpa
def test_attention_reads_a_long_micro_batch_in_blocks(family):
    model, rollouts = make_model(family), make_rollouts([(50, 60), (3, 5), (40, 70), (20, 30), (9, 1), (100, 20)])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        found = LocalTeacher(model, 1000).logprobs(rollouts, 1.0)
    calls = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    assert [call.input_shapes[0][2] for call in calls] == [116, 109, 58, 119] * 2
    for rollout, scores in zip(rollouts, found, strict=True):
        assert_close(scores.double(), own_token_logprobs(model.module, rollout), rtol=0, atol=1e-4)


def test_packing_keeps_to_the_budget_and_adds_no_padding():
    batches = list(pack(make_rollouts(), 16, CPU))
    assert [(len(batch.rollouts), batch.input_ids.shape[1]) for batch in batches] == [(2, 16), (1, 7), (1, 17), (1, 5)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_changes_its_logits_after_the_head_is_refused(dtype):
    module = make_module().to(dtype)
    module.register_forward_hook(lambda _module, _inputs, output: type(output)(logits=output.logits * 1.25))
    with pytest.raises(ValueError, match="does not reproduce its own logits"):
        LanguageModel(module, VOCAB, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_mixes_packed_sequences_is_refused(dtype):
    with pytest.raises(ValueError, match="does not keep packed sequences apart"):
        LanguageModel(make_module("bloom").to(dtype), VOCAB, dtype)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sampler_follows_the_model_through_padding_and_dropped_rows(family):
    model = make_model(family)
    rollouts = make_sampler(model, temperature=1.3).sample(PROMPTS, seed=0)
    assert [rollout.prompt for rollout in rollouts] == PROMPTS
    assert {rollout.stopped for rollout in rollouts} == {True, False}
    for rollout in rollouts:
        expected = own_token_logprobs(model.module, rollout, 1.3)
        assert_close(rollout.notes["sampler_logprobs"].double(), expected, rtol=0, atol=1e-4)
        assert not {END, 7, 8} & set(rollout.response[:-1])
        assert rollout.response[-1] in (END, 7, 8) if rollout.stopped else len(rollout.response) == 10


def test_the_sampler_bounds_its_batch_and_drops_finished_rows():
    model, rows = make_model(), []
    model.module.model.embed_tokens.register_forward_hook(lambda _module, ids, _output: rows.append(len(ids[0])))
    prompts = [replace(prompt, ids=(first,)) for first, prompt in enumerate(PROMPTS)]  # nothing to share or prefill
    rollouts = make_sampler(model, batch_size=4).sample(prompts, seed=0)
    assert max(rows) == 4
    assert sum(rows) == sum(len(rollout.response) for rollout in rollouts)


@pytest.mark.parametrize("family", ["llama", "phi", "qwen3_moe"])
def test_the_sampler_follows_the_model_in_bf16(family):
    model = make_model(family, dtype=torch.bfloat16, initializer_range=0.1)
    for rollout in make_sampler(model).sample(PROMPTS, seed=0):
        assert (rollout.notes["sampler_logprobs"] - own_token_logprobs(model.module, rollout)).abs().median() < 0.03


def test_torchs_own_layers_project_all_rows_in_one_product(monkeypatch):
    monkeypatch.setenv("OPDKERN_BACKEND", "portable")
    sampler = make_sampler(make_model(dtype=torch.bfloat16))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        sampler.sample(PROMPTS, seed=0)
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::bmm")]
    assert {event.name for event in products if event.input_shapes[1][-2:] == [32, VOCAB]} == {"aten::mm"}


def test_the_seed_alone_decides_the_samples():
    sampler = make_sampler(make_model("gpt2"))
    first, again, other = ([r.response for r in sampler.sample(PROMPTS, seed)] for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_sampler_uses_current_weights_and_leaves_them_fp32(dtype):
    model = make_model("phi", dtype=dtype)
    sampler = make_sampler(model)
    assert {rollout.response for rollout in sampler.sample(PROMPTS, seed=0)} != {(7,)}
    model.module.lm_head.bias.data[7] = 100
    assert {rollout.response for rollout in sampler.sample(PROMPTS, seed=0)} == {(7,)}
    assert {parameter.dtype for parameter in model.module.parameters()} == {torch.float32}


def test_rows_that_pad_the_head_are_never_sampled():
    model = make_model("phi", vocab_size=VOCAB + 8)
    model.module.lm_head.bias.data[VOCAB:] = 100
    assert max(max(rollout.response) for rollout in make_sampler(model).sample(PROMPTS, seed=0)) < VOCAB


def test_draws_follow_the_tempered_distribution():
    logits = torch.tensor([-torch.inf, 0.0, 1.0, -torch.inf, -1.0, -torch.inf])
    tokens, _ = draw(logits.expand(50_000, -1), 0.5, torch.Generator().manual_seed(0))
    shares = tokens[:, 0].bincount(minlength=6) / len(tokens)
    assert_close(shares, (logits / 0.5).softmax(-1), rtol=0.1, atol=0)
