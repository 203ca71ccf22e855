from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import CPU, FAMILIES, VOCAB, make_model, make_module, make_rollouts
from torch.testing import assert_close

from opdkern.rollout import Batch, LanguageModel, Rollout
from opdkern.rollout.sharing import Tree
from opdkern.tasks.prompts import Prompt
from opdkern.train.placement import recompute_layers


def siblings():
    """Each response after each prompt, after a common opening, and some twice. They fill several blocks."""
    rollouts = make_rollouts([(3, 5), (9, 1), (1, 30), (6, 12)])
    prompts = [replace(rollout.prompt, ids=(5, 6, 7) * 4 + rollout.prompt.ids[::-1]) for rollout in rollouts]
    crossed = [replace(rollout, prompt=prompt) for rollout in rollouts for prompt in prompts]
    return crossed + crossed[:3]


def alone(module, rollouts):
    states = [module.base_model(torch.tensor([r.prompt.ids + r.response])).last_hidden_state[0] for r in rollouts]
    return torch.cat([each[len(r.prompt.ids) - 1 : -1] for each, r in zip(states, rollouts, strict=True)])


def with_gradient(module, hidden):
    direction = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad((hidden * direction).mean(), module.base_model.parameters())
    return hidden, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("recompute", [False, True])
def test_states_and_gradients_are_those_of_each_rollout_alone(family, recompute):
    model, rollouts, read = make_model(family), siblings(), []
    expected = with_gradient(model.module, alone(model.module, rollouts))
    if recompute:
        recompute_layers(model.module)
    model.module.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    batch = Batch.of(rollouts, CPU)
    assert_close(with_gradient(model.module, model.hidden(batch)), expected, rtol=1e-3, atol=1e-4)
    openings = {sequence[: end + 1] for sequence in batch.sequences for end in range(len(sequence))}
    assert read == [batch.input_ids.numel() if "sliding_window" in FAMILIES[family] else len(openings)]


def test_under_autocast_the_gradient_is_near_that_of_fp32():
    model, batch = make_model(dtype=torch.bfloat16, initializer_range=0.05), Batch.of(siblings(), CPU)
    with model.autocast():
        hidden = model.hidden(batch)
    _, found = with_gradient(model.module, hidden)
    _, expected = with_gradient(model.module, alone(model.module, batch.rollouts))
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_a_model_that_would_misread_a_tree_is_only_packed():
    def add_previous_token(_, args, options):
        """Like a convolution that knows where packed sequences start."""
        positions, embed = options.get("position_ids"), module.get_input_embeddings()
        states = embed(args[0] if args else options["input_ids"])
        starts = torch.arange(states.shape[1])[None] == 0 if positions is None else positions == 0
        return (), options | {"input_ids": None, "inputs_embeds": states + states.roll(1, 1) * ~starts[..., None]}

    module, rollouts = make_module(), siblings()
    module.base_model.register_forward_pre_hook(add_previous_token, with_kwargs=True)
    found = LanguageModel(module, VOCAB, torch.float32).hidden(Batch.of(rollouts, CPU))
    assert_close(found, alone(module, rollouts), rtol=1e-3, atol=1e-4)


ids = st.lists(st.integers(0, 1), min_size=1, max_size=90).map(tuple)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(ids, ids), min_size=1, max_size=20))
def test_each_scored_token_sees_its_own_past_and_nothing_else(pairs):
    tree = Tree(Batch.of([Rollout(Prompt([], ids=prompt), response) for prompt, response in pairs], CPU))
    tokens, positions = tree.input_ids[None, ..., None], tree.position_ids[None, ..., None]
    pasts = []
    for _, keys, values, mask in tree.parts(tokens, tokens, positions, None):
        pasts += [(keys.flatten()[row].tolist(), values.flatten()[row].tolist()) for row in mask[0, 0]]
    expected = [list(prompt + response[:end]) for prompt, response in pairs for end in range(len(response))]
    assert [pasts[place] for place in tree.scored] == [(past, list(range(len(past)))) for past in expected]
