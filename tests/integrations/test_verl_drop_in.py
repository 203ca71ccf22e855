import importlib
import types

import pytest
import torch
from host_parity import ROWS, TOKENS, VOCAB, WIDTH, assert_near, assert_same_loss, draw
from train import tiny_models

from opdkern.integrations.turns import span_advantages

fused_head = pytest.importorskip("verl.models.transformers.fused_lm_head")
verls_own = fused_head._fused_forward
ours = importlib.import_module("opdkern.integrations.verl")
MASK = torch.tensor([[1, 1, 0, 1, 0, 1], [1, 0, 0, 1, 1, 0], [0, 0, 0, 0, 0, 0]])
LENGTHS = (6, 5, 1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize("shape", [(TOKENS,), (ROWS, TOKENS)])
@pytest.mark.parametrize("backend", ["torch", "liger"])
def test_logprobs_and_entropy(temperature, shape, backend):
    layer, hidden = torch.nn.Linear(WIDTH, VOCAB, bias=False), draw(*shape, WIDTH, std=5, trainable=True)
    arguments, upstream = (layer, hidden, torch.randint(VOCAB, shape), temperature, backend), draw(2, *shape)
    found, expected = (torch.stack(f(*arguments)) for f in (fused_head.fused_lm_head_forward, verls_own))
    assert_near(found, expected)
    assert_same_loss((found * upstream).sum(), (expected * upstream).sum(), [hidden, layer.weight])


@pytest.mark.parametrize("forward", ["forward_with_torch_backend", "forward_with_triton_backend"])
def test_a_models_fused_forward_matches_its_plain_one(forward):
    from verl.models.transformers import dense_common

    model, ids = tiny_models.make_module("phi").eval(), torch.randint(tiny_models.VOCAB, (ROWS, TOKENS))
    found = getattr(dense_common, forward)(model, ids, temperature=0.7, return_dict=True)
    policy = torch.distributions.Categorical(logits=model(ids).logits / 0.7)
    expected = policy.log_prob(ids.roll(-1, 1)).sum() + 0.1 * policy.entropy().sum()
    assert_same_loss(found.log_probs.sum() + 0.1 * found.entropy.sum(), expected, [*model.lm_head.parameters()])


def test_top_k_labels_and_an_adapter_are_refused():
    layer, hidden, labels = torch.nn.Linear(WIDTH, VOCAB), draw(TOKENS, WIDTH), torch.zeros(TOKENS, 3).long()
    with pytest.raises(ValueError, match="top-k labels"):
        fused_head.fused_lm_head_forward(layer, hidden, labels, 1.0, "triton", use_linear_cross_entropy=True)
    with pytest.raises(ValueError, match="adapter"):
        fused_head.fused_lm_head_forward(torch.nn.ModuleDict({"base_layer": layer}), hidden, labels[:, 0], 1.0, "torch")


def nested(rows, lengths=LENGTHS):
    return torch.nested.as_nested_tensor([row[:n] for row, n in zip(rows, lengths, strict=True)], layout=torch.jagged)


@pytest.fixture
def batch():
    """Padded tensors. With one-token prompts, a sequence's values start with its response's."""
    logprobs, teacher = -draw(3, 7, trainable=True).abs(), -draw(3, 7, std=9).abs()
    old, advantages = logprobs.detach()[:, :6] + draw(3, 6, std=0.3), torch.tensor([1.0, -0.5, 0])[:, None] * MASK
    return types.SimpleNamespace(logprobs=logprobs, teacher=teacher, old=old, advantages=advantages)


def update_loss(batch, loss_mode, **settings):
    """What verl's actor minimises."""
    from verl.trainer.distillation.losses import distillation_ppo_loss
    from verl.utils.tensordict_utils import get_tensordict
    from verl.workers.config import ActorConfig, DistillationLossConfig

    whole = [length + 1 for length in LENGTHS]
    tensors = {"responses": MASK, "response_mask": MASK, "old_log_probs": batch.old, "advantages": batch.advantages}
    tensors = {name: nested(rows) for name, rows in tensors.items()}
    tensors |= {"prompts": nested(MASK, [1] * 3), "teacher_logprobs": nested(batch.teacher[..., None], whole)}
    data = get_tensordict(tensors, {"dp_size": 1, "batch_num_tokens": int(MASK.sum()), "global_batch_size": 3})
    settings = {"use_policy_gradient": True, "use_task_rewards": False, "loss_max_clamp": None} | settings
    distillation = types.SimpleNamespace(distillation_loss=DistillationLossConfig(loss_mode=loss_mode, **settings))
    actor = ActorConfig(strategy="fsdp2", rollout_n=1, ppo_micro_batch_size_per_gpu=3)
    return distillation_ppo_loss(actor, distillation, {"log_probs": nested(batch.logprobs, whole)}, data)[0]


def with_advantages(batch, advantages):
    """verl's own k1 loss, under a teacher that makes it use these advantages."""
    teacher = batch.logprobs.detach() + torch.nn.functional.pad(advantages, (0, 1))
    return update_loss(types.SimpleNamespace(**vars(batch) | {"teacher": teacher}), "k1")


@pytest.mark.parametrize("clamp", [None, 2.0])
def test_clip_is_verls_clamped_k1(batch, clamp):
    found, expected = (
        update_loss(batch, mode, loss_max_clamp=limit) for mode, limit in [("opdkern_clip", clamp), ("k1", clamp or 10)]
    )
    assert_same_loss(found, expected, [batch.logprobs])


def test_log_scale_and_uneven_bounds(batch):
    ours.register_regulation("uneven", "clip", (-3, 0.1))
    raw = (batch.teacher - batch.logprobs.detach())[:, :6]
    for mode, advantages in {"opdkern_log_scale": raw.sign() * raw.abs().log1p(), "uneven": raw.clamp(-3, 0.1)}.items():
        assert_same_loss(update_loss(batch, mode), with_advantages(batch, advantages), [batch.logprobs])


def test_span_credit(batch):
    advantages = span_advantages(batch.teacher[:, :6] - batch.old, MASK, batch.advantages[:, 0])
    assert not torch.allclose(advantages, batch.advantages)
    assert_same_loss(update_loss(batch, "opdkern_span_credit"), with_advantages(batch, advantages), [batch.logprobs])


def test_settings_that_would_change_the_objective_are_refused(batch):
    with pytest.raises(ValueError, match="use_policy_gradient"):
        update_loss(batch, "opdkern_log_scale", use_policy_gradient=False)
    with pytest.raises(ValueError, match="use_task_rewards"):
        update_loss(batch, "opdkern_span_credit", use_task_rewards=True)
    batch.advantages = draw(3, 6)
    with pytest.raises(ValueError, match="adv_estimator"):
        update_loss(batch, "opdkern_span_credit")
