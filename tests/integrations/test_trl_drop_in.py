import types

import datasets
import peft
import pytest
import torch
from host_parity import assert_near
from train.tiny_models import VOCAB, make_module, make_tokenizer, save

trl = pytest.importorskip("trl")
ours = pytest.importorskip("opdkern.integrations.trl")

PROMPTS = [{"prompt": "cdefghij"[: 1 + row % 8], "teacher_id": "xyy"[row % 3]} for row in range(16)]
COMMON = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 3,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_completion_length": 6,
    "pad_to_multiple_of": 4,
    "gradient_checkpointing": False,
    # Adam and clipping would hide a gradient of the wrong size.
    "optim": "sgd",
    "max_grad_norm": 0,
    "learning_rate": 0.05,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
}


@pytest.fixture(autouse=True)
def workplace(monkeypatch, tmp_path):
    monkeypatch.setenv("CI", "1")  # Turns off TRL's telemetry.
    monkeypatch.chdir(tmp_path)


def build(kind, config, family, lora, **arguments):
    tokenizer = make_tokenizer(chat=True)
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False) if lora else None
    model = save(config.output_dir, make_module(family, num_hidden_layers=1), tokenizer)
    data = datasets.Dataset.from_list(PROMPTS)
    return kind(model, args=config, train_dataset=data, processing_class=tokenizer, peft_config=adapter, **arguments)


def distiller(side, family="llama", teachers="qwen3", lora=False, config=None, **regulation):
    made = [make_module(name, seed, hidden_size=16) for seed, name in enumerate(teachers.split(), 1)]
    teacher = made[0] if len(made) == 1 else dict(zip("xy", made, strict=True))
    config = trl.DistillationConfig("run", **COMMON | (config or {}))
    return build(side.DistillationTrainer, config, family, lora, teacher_model=teacher, **regulation)


def reinforcer(side, family="llama", lora=False, config=None):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    config = trl.GRPOConfig("run", num_generations=2, **COMMON | (config or {}))
    return build(side.GRPOTrainer, config, family, lora, reward_funcs=reward)


def trained(trainer):
    weights = [each for each in trainer.model.parameters() if each.requires_grad]
    before = torch.nn.utils.parameters_to_vector(weights)
    trainer.train()
    logs = [{key: log[key] for key in ("loss", "entropy", "kl") if key in log} for log in trainer.state.log_history[:3]]
    return torch.nn.utils.parameters_to_vector(weights) - before, logs


def assert_same_training(make, case, monkeypatch):
    expected, expected_logs = trained(make(trl, **case))
    for kernel in (trl.kernels.ChunkedLogProbFunction, trl.kernels.chunked_divergence.ChunkedDivergenceFunction):
        monkeypatch.setattr(kernel, "apply", lambda *_: pytest.fail("TRL's own kernel ran"))
    update, logs = trained(make(ours, **case))
    assert expected.norm() > 1e-3
    assert_near(update, expected, 1e-4)
    assert logs == [pytest.approx(log, rel=1e-4, abs=1e-6) for log in expected_logs]


@pytest.mark.parametrize(
    "case",
    [
        {"config": {"gradient_checkpointing": True}},
        {"lora": True, "family": "gemma2", "teachers": "granite", "config": {"beta": 0.3, "temperature": 0.7}},
        {"family": "phi", "teachers": "phi gemma2", "config": {"beta": 0.0}},
    ],
    ids=["reverse_kl", "lora_jsd_capped_and_scaled", "forward_kl_two_teachers_biased"],
)
def test_distillation_trains_as_trl_does(case, monkeypatch):
    assert_same_training(distiller, case, monkeypatch)


@pytest.mark.parametrize(
    "case",
    [
        {"family": "phi", "config": {"beta": 0.1, "num_iterations": 2, "entropy_coef": 0.1, "temperature": 0.7}},
        {"family": "gemma2", "lora": True, "config": {"beta": 0.1, "loss_type": "grpo", "top_entropy_quantile": 0.5}},
        {"family": "granite", "config": {"importance_sampling_level": "sequence", "cast_lm_head_to_fp32": True}},
    ],
    ids=["reference_off_policy_entropy", "lora_capped", "sequence_level_scaled"],
)
def test_grpo_trains_as_trl_does(case, monkeypatch):
    assert_same_training(reinforcer, case, monkeypatch)


def micro_batch():
    ids = torch.randint(VOCAB, (3, 8), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(5) < torch.tensor([5, 2, 4])[:, None]).long()
    prompts = {"prompt_ids": ids[:, :3], "prompt_mask": torch.ones_like(ids[:, :3])}
    return ids, prompts | {"completion_ids": ids[:, 3:], "completion_mask": mask, "teacher_id": ["y", "x", "y"]}


@pytest.mark.parametrize("regulation", [{"regulation": "clip", "bounds": (-1.0, 0.5)}, {"regulation": "log_scale"}])
def test_regulated_distillation(regulation):
    trainer = distiller(ours, teachers="qwen3 phi", config={"temperature": 0.7}, **regulation)
    ids, inputs = micro_batch()
    inputs["tool_mask"] = torch.ones(3, 5).long().index_fill(1, torch.tensor(1), 0)
    mask = inputs["completion_mask"] * inputs["tool_mask"]

    def score(model):
        return (model(ids).logits[:, 2:-1] / 0.7).log_softmax(-1).gather(2, ids[:, 3:, None])[..., 0]

    logprobs = score(trainer.model)
    targets = [score(trainer.teacher_models[name])[row] for row, name in enumerate(inputs["teacher_id"])]
    raw = (torch.stack(targets) - logprobs).detach()
    advantages = raw.clamp(-1, 0.5) if "bounds" in regulation else raw.sign() * raw.abs().log1p()
    expected = -(advantages * (logprobs - logprobs.detach()).exp() * mask).sum() / mask.sum()
    found = trainer.compute_loss(trainer.model, inputs)
    assert_near(found, expected)
    assert_near(*(torch.autograd.grad(loss, trainer.model.lm_head.weight)[0] for loss in (found, expected)))
    if "bounds" in regulation:
        clipped = ((raw != advantages) * mask).sum() / mask.sum()
        assert trainer._metrics["eval"]["advantage_clip_fraction"] == [pytest.approx(clipped.item())]


@pytest.mark.parametrize(
    ("kind", "settings", "arguments", "cause"),
    [
        ("Distillation", {"beta": 0.5}, {"regulation": "clip"}, "beta must be 1"),
        ("Distillation", {}, {"regulation": "cap"}, "regulation"),
        ("Distillation", {}, {"bounds": (-1, 1)}, "bounds"),
        ("Distillation", {"deepspeed_plugin": types.SimpleNamespace(zero_stage=3)}, {}, "ZeRO stage 3"),
        ("GRPO", {"deepspeed_plugin": types.SimpleNamespace(zero_stage=3)}, {}, "ZeRO stage 3"),
        ("GRPO", {"use_vllm": True, "top_p": 0.9}, {}, "vllm_importance_sampling_correction with top_p"),
    ],
)
def test_refusals_come_before_a_model_loads(kind, settings, arguments, cause):
    config = getattr(trl, f"{kind}Config")("run", use_cpu=True, bf16=False)
    vars(config).update(settings)
    with pytest.raises(ValueError, match=cause):
        getattr(ours, f"{kind}Trainer")("./no-such-model", args=config, **arguments)


def test_a_sampling_mask_is_refused():
    trainer, (ids, _) = reinforcer(ours), micro_batch()
    with pytest.raises(ValueError, match="sampling_mask"):
        trainer._get_per_token_logps_and_entropies(trainer.model, ids, ids >= 0, 5, sampling_mask=ids[:, 3:, None])
    assert trl.trainer.utils._ChunkedLogProbFunction is trl.kernels.ChunkedLogProbFunction


def test_a_moved_hook_is_refused(monkeypatch):
    trainer = distiller(ours)
    monkeypatch.setattr(trl.DistillationTrainer, "compute_loss", lambda *_: torch.zeros(()))
    with pytest.raises(ValueError, match="_chunked_divergence_loss was not called"):
        trainer.compute_loss(trainer.model, micro_batch()[1])
    monkeypatch.setattr("trl.trainer.distillation_trainer._chunked_divergence_loss", lambda logits: logits)
    with pytest.raises(ValueError, match=r"_chunked_divergence_loss takes \(logits\)"):
        ours.DistillationTrainer("./no-such-model")
    monkeypatch.delattr("trl.trainer.utils._ChunkedLogProbFunction")
    with pytest.raises(ValueError, match=rf"trl {trl.__version__}: .*_ChunkedLogProbFunction is gone"):
        ours.GRPOTrainer("./no-such-model")
