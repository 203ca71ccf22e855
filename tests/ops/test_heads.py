import pytest
import torch
from oracle import TOLERANCE, both_schedules, check, error, every_loss, fused, peaked

import opdkern
from opdkern import Head
from opdkern.ops import reference

transformers = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.5,
}


def tiny(family, **settings):
    config = transformers.AutoConfig.for_model(family, **SMALL | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@every_loss
@both_schedules
def test_heads_padded_to_different_sizes_share_the_real_vocabulary(device, loss, reduction):
    pair = peaked(device, vocab=320, bias=True)
    pair.tokens %= 300
    pair.teacher_weight = pair.teacher_weight[:310]
    pair.weight.data[300:] = pair.teacher_weight[300:] = 100.0
    pair.head_options = pair.teacher_head_options = {"vocab_size": 300}
    check(loss, pair, reduction=reduction)
    gradients = torch.autograd.grad(fused(loss, pair, reduction=reduction).sum(), [pair.weight, pair.bias])
    assert not any(gradient[300:].any() for gradient in gradients)


@every_loss
@both_schedules
@pytest.mark.parametrize(
    ("student", "teacher"),
    [({"scale": 0.5, "softcap": 12.0}, {"scale": 1.3}), ({"scale": None, "softcap": None}, {"softcap": 30.0})],
)
def test_each_model_has_its_own_bias_scale_and_cap(device, loss, reduction, student, teacher):
    pair = peaked(device, bias=True)
    pair.head_options, pair.teacher_head_options = student, teacher | {"bias": torch.randn(301, device=device)}
    check(loss, pair, reduction=reduction, temperature=0.8, max_workspace=30_000 if reduction == "none" else None)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen3", {}),
        ("gpt2", {}),
        ("phi", {}),
        ("gemma2", {"final_logit_softcapping": 3.0}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("cohere", {"logit_scale": 0.25}),
        ("granite", {"logits_scaling": 4.0}),
        ("mpt", {"logit_scale": 0.25}),
    ],
)
def test_head_of_matches_the_models_own_forward(device, family, settings):
    model = tiny(family, **settings).to(device)
    if model.lm_head.bias is not None:
        model.lm_head.bias.data.normal_()
    ids = torch.randint(3, 50, (1, 5), device=device)
    got = opdkern.linear_logprobs(model.base_model(ids).last_hidden_state, Head.of(model), ids)
    want = reference.logprobs(model(ids).logits.double(), ids)[0]
    assert error(got, want) < TOLERANCE[torch.float32]
    # A tied weight receives the embedding's gradient and the head's.
    gradients = (torch.autograd.grad(x.sum(), model.lm_head.weight)[0] for x in (got, want))
    assert error(*gradients) < TOLERANCE[torch.float32]


def test_head_of_follows_a_replaced_weight():
    model = tiny("llama")
    head = Head.of(model)
    model.resize_token_embeddings(64, mean_resizing=False)
    assert head.weight is model.lm_head.weight
    assert len(head.weight) == 64


def test_head_of_compiles():
    model, ids = tiny("gemma2"), torch.randint(50, (4,))
    head, hidden = Head.of(model), torch.randn(4, 16)
    compiled = torch.compile(opdkern.linear_logprobs, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(hidden, head, ids), opdkern.linear_logprobs(hidden, head, ids))


@pytest.mark.parametrize("lora", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_on_the_head_is_refused_even_if_added_later(lora):
    peft = pytest.importorskip("peft")
    model = tiny("llama")
    head = Head.of(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**lora))
    with pytest.raises(ValueError, match="adapter"):
        Head.of(adapted)
    with pytest.raises(ValueError, match="adapter"):
        opdkern.linear_logprobs(torch.randn(2, 16), head, torch.tensor([1, 2]))


def test_adapters_and_heads_elsewhere_are_welcome():
    peft = pytest.importorskip("peft")
    model = tiny("llama")
    model.value_head = torch.nn.Linear(16, 1)
    assert Head.of(peft.get_peft_model(model, peft.LoraConfig())).weight is model.lm_head.weight


def test_heads_that_are_not_one_linear_layer_are_refused():
    hooked, patched = tiny("llama"), tiny("llama")
    patched.lm_head.forward = lambda hidden: 2 * hidden @ patched.lm_head.weight.T
    hooked.lm_head.register_forward_hook(lambda module, args, output: 2 * output)
    for model, message in [
        (hooked, "hook"),
        (patched, "forward of its own"),
        (tiny("bert", is_decoder=True), "one linear layer"),
        (tiny("electra", is_decoder=True), "one linear layer"),
        (
            transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=50, d_ff=8, num_layers=1)),
            "not a decoder",
        ),
        (tiny("llama").model, "no output layer"),
        (torch.nn.Linear(2, 2), "transformers model"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            Head.of(model)
