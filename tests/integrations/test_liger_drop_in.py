import inspect
import itertools

import pytest
import torch
from host_parity import ROWS, TOKENS, VOCAB, WIDTH, assert_near, assert_same_loss, draw

from opdkern.integrations import liger as ours

theirs = pytest.importorskip("liger_kernel.chunked_loss")
triton_jsd = pytest.importorskip("liger_kernel.transformers.fused_linear_jsd")

LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo"]
LEVELS = [*itertools.product(LOSS_TYPES, ["token"]), *itertools.product(LOSS_TYPES[:5], ["sequence"])]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def distillation_operands(ignore_index=-100, teacher_vocab=VOCAB):
    labels = torch.randint(VOCAB, (TOKENS,)).index_fill(0, torch.tensor([0, 4]), ignore_index)
    student = draw(TOKENS, WIDTH, trainable=True), draw(VOCAB, WIDTH, std=0.7, trainable=True)
    return *student, draw(TOKENS, 24), draw(teacher_vocab, 24, std=0.5), labels


def policy_operands():
    hidden, weight = draw(ROWS, TOKENS, WIDTH, trainable=True), draw(VOCAB, WIDTH, std=0.7, trainable=True)
    mask = torch.arange(TOKENS) < torch.tensor([7, 3, 0, 5])[:, None]
    return hidden, weight, torch.randint(VOCAB, (ROWS, TOKENS)), mask.long(), torch.tensor([1.0, -0.7, 0.4, -1.5])


@pytest.mark.parametrize("name", ours.__all__)
def test_signatures_are_ligers(name):
    def signatures(loss):
        return [[(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (loss, loss.forward)]

    assert signatures(getattr(ours, name)) == signatures(getattr(theirs, name, None) or getattr(triton_jsd, name))


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize(("hard", "soft"), [(0.5, 0.5), (0.0, 2.0), (1.0, 0.0)])
@pytest.mark.parametrize("unusual", [False, True])
def test_jsd_loss(beta, hard, soft, unusual):
    options = {"ignore_index": 5, "temperature": 2.0, "return_soft_hard_loss": True} if unusual else {}
    operands = distillation_operands(5, VOCAB + 3) if unusual else distillation_operands()
    biases = (draw(VOCAB, trainable=True), draw(VOCAB + 3)) if unusual else ()
    found, expected = (
        side.LigerFusedLinearJSDLoss(hard, soft, beta, compiled=False, **options)(*operands, *biases)
        for side in (ours, theirs)
    )
    if unusual:
        assert_near(torch.stack(found), torch.stack(expected))
        found, expected = found[0], expected[0]
    assert_same_loss(found, expected, [*operands[:2], *biases[:1]])


@pytest.fixture
def boolean_comparisons(monkeypatch):
    """Triton's interpreter gives a comparison its operands' type, on which Liger's kernel fails."""
    from triton import language
    from triton.runtime.interpreter import InterpreterBuilder

    def binary_op(*arguments, original=InterpreterBuilder.binary_op):
        result = original(*arguments)
        if result.data.dtype == bool:
            result.dtype = language.int1
        return result

    monkeypatch.setattr(InterpreterBuilder, "binary_op", binary_op)


@pytest.mark.usefixtures("boolean_comparisons")
@pytest.mark.parametrize(("beta", "temperature", "labelled"), [(0.0, 1.0, True), (0.3, 2.0, True), (1.0, 0.5, False)])
def test_triton_jsd(beta, temperature, labelled):
    *models, labels = distillation_operands(ignore_index=5)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    operands = [*(each.to(device) for each in models), labels.to(device) if labelled else None]
    found, expected = (side.LigerFusedLinearJSD(beta, 5, temperature)(*operands) for side in (ours, triton_jsd))
    assert_same_loss(found, expected, operands[:2])


def test_a_batch_with_no_labels_trains_nothing():
    *models, labels = distillation_operands()
    loss = ours.LigerFusedLinearJSDLoss()(*models, labels.fill_(-100))
    assert loss == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, models[:2]))


@pytest.mark.parametrize(("loss_type", "level"), LEVELS)
@pytest.mark.parametrize("case", ["on_policy", "reference_model", "everything", "no_reference"])
def test_grpo_loss(loss_type, level, case):
    operands = hidden, weight, tokens, *_ = policy_operands()
    bias = draw(VOCAB, trainable=True)
    logprobs = ((hidden @ weight.T + bias) / 0.8).log_softmax(-1).gather(2, tokens[..., None])[..., 0].detach()
    old = {"old_per_token_logps": logprobs + draw(ROWS, TOKENS, std=0.6)}
    reference = {"ref_input": hidden.detach(), "ref_weight": weight.detach() * 0.9, "ref_bias": draw(VOCAB, std=0.1)}
    tuned = {
        "epsilon_low": 0.1,
        "epsilon_high": 0.3,
        "sapo_temperature_neg": 2.0,
        "vespo_k_pos": 1.5,
        "vespo_lambda_neg": 1,
    }
    ratios = {"vllm_is_ratio": draw(ROWS, TOKENS, std=0.1).exp(), "num_items_in_batch": torch.tensor(40)}
    options, inputs = {
        "on_policy": ({"beta": 0.0, "use_ref_model": False}, {}),
        "reference_model": ({}, reference | old | {"vllm_is_ratio": draw(ROWS, std=0.1).exp()}),
        "everything": (
            tuned | {"beta": 0.3, "delta": 1.4, "use_bias_correction_kl": True},
            old | ratios | {"ref_per_token_logps": logprobs + draw(ROWS, TOKENS)},
        ),
        "no_reference": ({"use_ref_model": False}, old | {"num_items_in_batch": 40}),
    }[case]
    options |= {"loss_type": loss_type, "importance_sampling_level": level, "max_completion_length": 9}
    (found, metrics), (expected, expected_metrics) = (
        side.LigerFusedLinearGRPOLoss(compiled=False, temperature=0.8, **options)(*operands, bias, **inputs)
        for side in (ours, theirs)
    )
    assert_same_loss(found, expected, [hidden, weight, bias])
    torch.testing.assert_close(metrics, expected_metrics)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("LigerFusedLinearJSD", "accum_dtype", torch.bfloat16),
        ("LigerFusedLinearJSD", "jsd_beta", 1.5),
        ("LigerFusedLinearJSDLoss", "temperature", 0),
        ("LigerFusedLinearGRPOLoss", "loss_type", "ppo"),
        ("LigerFusedLinearGRPOLoss", "delta", -1),
    ],
)
def test_bad_options_are_refused_by_name(name, option, value):
    with pytest.raises(ValueError, match=option):
        getattr(ours, name)(**{option: value})


@pytest.mark.parametrize(
    ("options", "inputs", "cause"),
    [
        ({"beta": 0.1}, {}, "ref_per_token_logps"),
        ({"loss_type": "dr_grpo"}, {}, "max_completion_length"),
        ({"loss_type": "sapo", "importance_sampling_level": "sequence"}, {}, "importance_sampling_level"),
        ({}, {"vllm_is_ratio": torch.ones(ROWS, 2)}, "vllm_is_ratio"),
    ],
)
def test_bad_calls_are_refused_by_name(options, inputs, cause):
    with pytest.raises(ValueError, match=cause):
        ours.LigerFusedLinearGRPOLoss(**{"beta": 0.0} | options)(*policy_operands(), **inputs)


def test_a_chunk_size_is_reported():
    with pytest.warns(UserWarning, match="chunk_size=256"):
        ours.LigerFusedLinearJSDLoss(chunk_size=256)
