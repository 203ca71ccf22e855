from pathlib import Path

import peft
import pytest
import torch
import transformers
from tiny_models import FAMILIES, make_module, make_rollouts, make_tokenizer, own_logprobs, save
from torch.nn.utils import parameters_to_vector

from opdkern.cli import main
from opdkern.train import load_recipe, train
from opdkern.train.plan import plan_memory
from opdkern.train.plan.tracing import peak_bytes
from opdkern.train.update import accumulate


def gradient_and_peak(trainer):
    student, rollouts = trainer.pair.student, make_rollouts([(20, 40)] * 4)
    peak = peak_bytes(lambda: accumulate(student, trainer.experiment.method, rollouts, 4096))
    return parameters_to_vector(weight.grad for weight in trainer.optimizer.parameters.values()), peak


@pytest.mark.parametrize("family", FAMILIES)
def test_activation_checkpointing_gives_the_same_gradient_in_less_memory(make_trainer, family):
    student = save(Path("deep"), make_module(family, num_hidden_layers=6), make_tokenizer(chat=True))
    trainers = (make_trainer(student=student, memory={"activation_checkpointing": on}) for on in (False, True))
    (wanted, before), (gradient, after) = map(gradient_and_peak, trainers)
    assert (gradient - wanted).norm() <= 1e-5 * wanted.norm()
    assert after < 0.6 * before


def test_lora_learns_and_saves_an_adapter_and_a_merged_model(make_trainer):
    # The head stays frozen, so it must be able to give peaked logits already.
    student = save(Path("student"), make_module(), make_tokenizer(chat=True))
    trainer = make_trainer(student=student, steps=40, batch_size=32, lora={"rank": 8})
    result, rollout = trainer.run(), make_rollouts()[0]
    assert result.evaluations[40].metrics["eval/kl"] < 0.5 * result.evaluations[0].metrics["eval/kl"]
    assert all("lora_" in name for name in trainer.optimizer.parameters)
    load = transformers.AutoModelForCausalLM.from_pretrained
    adapted = peft.PeftModel.from_pretrained(load(trainer.config.student), result.folder / "adapter")
    wanted = own_logprobs(trainer.pair.student.module.cpu(), rollout)
    for model in (load(result.folder / "model"), adapted):
        torch.testing.assert_close(own_logprobs(model, rollout), wanted, rtol=0, atol=1e-4)


def test_under_lora_one_set_of_weights_is_student_sampler_and_frozen_teacher(make_trainer):
    trainer = make_trainer(lora={"rank": 2, "targets": "q_proj, up_proj"}, precision="bf16", device="cpu")
    student, rollout = trainer.pair.student, make_rollouts()[0]
    teacher = student.frozen_copy()
    before = own_logprobs(teacher.module, rollout)
    trainer.step(1)
    assert {name.split(".")[-4] for name in trainer.optimizer.parameters} == {"q_proj", "up_proj"}
    assert {weight.dtype for weight in trainer.optimizer.parameters.values()} == {torch.float32}
    student.merged()
    assert torch.equal(own_logprobs(teacher.module, rollout), before)
    assert not torch.equal(own_logprobs(student.inference_copy().module, rollout), before)
    for other in (teacher, student.inference_copy()):
        for name, weight in student.module.named_parameters():
            assert (other.module.get_parameter(name).data_ptr() == weight.data_ptr()) == ("lora_" not in name)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lora": {"rank": 2, "targets": "q_proj,qproj"}}, "lora.targets has 'qproj'"),
        ({"lora": {"rank": 2, "targets": "lm_head"}}, "with an adapter"),
        ({"lora": {"alpha": 2}}, "acts only when lora.rank is set"),
        ({"lora": {"rank": 2}, "memory": {"offload": True}}, "memory.offload is True, but it has no effect"),
    ],
)
def test_memory_settings_that_cannot_work_are_refused(recipe, overrides, message):
    with pytest.raises(ValueError, match=message):
        train(recipe, **overrides)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gemma2", "gpt2"])
def test_a_dry_run_loads_no_weights_and_writes_nothing(recipe, no_weights, capsys, family):
    student = save(Path("student"), make_module(family), make_tokenizer(chat=True))
    assert main(["train", str(recipe), "--dry-run", "--ranks", "2", "--student", student, "--precision", "bf16"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("weights", "optimiser", "activations", "loss workspace", "cache", "peak"))
    assert not Path("runs").exists()


@pytest.mark.parametrize("overrides", [{}, {"lora.rank": 4}, {"memory.activation_checkpointing": True}], ids=str)
def test_the_plan_is_near_the_tensors_that_a_run_holds(recipe, make_trainer, overrides):
    module = make_module(hidden_size=128, intermediate_size=512, num_hidden_layers=4, eos_token_id=None)
    tokenizer = make_tokenizer(chat=True)
    tokenizer.eos_token = None  # so that every response reaches its limit
    model = save(Path("wider"), module, tokenizer)
    overrides = overrides | {"student": model, "teacher": model, "sampling.max_tokens": 24, "micro_batch_tokens": 256}
    trainer = make_trainer(device="cpu", **overrides)
    loaded = sum(
        weight.nbytes for side in (trainer.pair.student, trainer.pair.teacher) for weight in side.root.parameters()
    )
    measured = loaded + peak_bytes(lambda: [trainer.step(step) for step in (1, 2)])
    assert plan_memory(load_recipe(recipe, device="cpu", **overrides)).peak == pytest.approx(measured, rel=0.2)
