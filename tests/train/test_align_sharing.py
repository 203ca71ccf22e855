from dataclasses import replace

import pytest
import torch
from align_fixtures import save_encoder
from tiny_models import CPU, END, FAMILIES, make_model, make_rollouts, make_tokenizer, own_logprobs, own_token_logprobs
from torch.testing import assert_close

from opdkern.rollout import TransformersSampler
from opdkern.rollout.embedding import SentenceEncoder
from opdkern.rollout.scorer import SharedPrefixScorer


def crossed(opening):
    """Every response after every prompt, twice. The prompts differ in length after a common opening."""
    rollouts = make_rollouts()
    prompts = [replace(rollout.prompt, ids=opening + rollout.prompt.ids[::-1]) for rollout in rollouts]
    return [replace(rollout, prompt=prompt) for rollout in rollouts for prompt in prompts] * 2


def count_tokens(model):
    read = []
    model.module.get_input_embeddings().register_forward_hook(lambda _module, ids, _out: read.append(ids[0].numel()))
    return read


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("opening", "budget"), [((), 1000), ((5, 6, 7, 8, 9), 1000), ((5, 6), 4)])
def test_shared_scores_equal_those_of_each_rollout_alone(family, opening, budget):
    model, rollouts = make_model(family), crossed(opening)[:30]
    for rollout, scores in zip(rollouts, SharedPrefixScorer(model, budget).logprobs(rollouts, 0.7), strict=True):
        assert_close(scores.double(), own_token_logprobs(model.module, rollout, 0.7), rtol=0, atol=1e-4)


def test_the_opening_each_prompt_and_each_pair_are_read_once():
    model = make_model()
    read = count_tokens(model)
    SharedPrefixScorer(model, 1000).logprobs(crossed((5,) * 40), 1.0)
    assert read == [40, 5 * 8, 25 * 12]


def test_a_small_budget_parts_prompts_and_not_their_responses():
    model = make_model()
    read = count_tokens(model)
    SharedPrefixScorer(model, 30).logprobs(crossed((5,) * 40), 1.0)
    assert sorted(read) == [40, 42, 43, 45, 48] + [5 * 12] * 5


def test_samples_of_one_prompt_share_its_prefill_and_are_independent():
    model, rollout = make_model(), make_rollouts()[1]
    expected = own_logprobs(model.module, rollout)[0].exp()
    read = count_tokens(model)
    samples = TransformersSampler(model, [END], 1, 1.0, 4000).sample([rollout.prompt] * 4000, seed=0)
    assert sum(read) == len(rollout.prompt.ids)
    shares = torch.tensor([sample.response[0] for sample in samples]).bincount(minlength=len(expected)) / 4000
    assert_close(shares.double(), expected, rtol=0, atol=0.03)


def test_temperature_zero_is_greedy():
    model = make_model()
    for rollout in TransformersSampler(model, [END], 6, 0.0, 8).sample([r.prompt for r in crossed((5, 6))[:7]], seed=0):
        assert own_logprobs(model.module, rollout).argmax(-1).tolist() == list(rollout.response)


@pytest.mark.parametrize(
    ("family", "pooling", "pool"),
    [
        ("bert", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, lambda states: states.mean(0)),
        ("bert", {"pooling_mode": "cls"}, lambda states: states[0]),
        ("qwen3", {"pooling_mode_lasttoken": True}, lambda states: states[-1]),
    ],
)
def test_the_encoder_pools_as_its_config_says(tmp_path, family, pooling, pool):
    tokenizer = make_tokenizer(chat=False)
    folder = save_encoder(tmp_path, family, pooling, tokenizer)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 9}')
    encoder = SentenceEncoder(folder)
    encoder.load(CPU, torch.float32)
    vectors = encoder(["go", " one \n two", "", "go", "this is too long"])
    for row, text in ((0, "go"), (1, "one two"), (3, "go"), (4, "this is t")):
        expected = pool(encoder.module(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0])
        assert_close(vectors[row], expected / expected.norm())
    assert not vectors[2].any()


def test_an_encoder_that_would_be_pooled_wrongly_is_refused(tmp_path):
    folder = save_encoder(tmp_path, "bert", {"pooling_mode_max_tokens": True}, make_tokenizer(chat=False))
    with pytest.raises(ValueError, match=r"pools by \['pooling_mode_max_tokens'\]"):
        SentenceEncoder(folder)
    (tmp_path / "modules.json").unlink()
    with pytest.raises(ValueError, match="must be a sentence-transformers model"):
        SentenceEncoder(folder)
