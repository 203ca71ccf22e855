import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import (
    END,
    EOS,
    TEMPLATE,
    TOKENS,
    VOCAB,
    make_module,
    make_tokenizer,
    own_logprobs,
    read_jsonl,
    save,
)
from torch.nn.utils import parameters_to_vector

from opdkern.rollout import Rollout
from opdkern.train import train


def weights(module):
    return parameters_to_vector(module.parameters()).detach().cpu()


def saved_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(Path(folder, "model"))


@pytest.mark.parametrize(
    "overrides",
    [
        {"loss": {"kind": "reverse_kl"}},
        {"loss": {"kind": "reverse_kl"}, "precision": "bf16"},
        {"loss": {"kind": "reverse_kl", "top_k": 24, "reduction": "sequence_mean"}},
        {"loss": {"kind": "forward_kl", "temperature": 1.5}},
        {"loss": {"kind": "jsd", "beta": 0.3}},
        {"loss": {"kind": "sampled"}},
        {"loss": {"kind": "sampled"}, "sampling": {"temperature": 1.3}, "precision": "bf16"},
        {"loss": {"kind": "sampled", "regulation": "clip", "bounds": [-5, 5]}},
        {"loss": {"kind": "sampled", "regulation": "log_scale"}},
    ],
    ids=str,
)
def test_each_loss_halves_the_held_out_kl(recipe, overrides):
    result = train(recipe, steps=60, batch_size=64, **overrides)
    before, after = (result.evaluations[step].metrics["eval/kl"] for step in (0, 60))
    assert after < before / 2


def test_loss_settings_reach_the_loss(make_trainer):
    settings = [
        {},
        {"temperature": 2},
        {"top_k": 4},
        {"reduction": "sequence_mean"},
        {"kind": "forward_kl"},
        {"kind": "jsd"},
        {"kind": "jsd", "beta": 0.1},
        {"kind": "sampled"},
        {"kind": "sampled", "temperature": 2},
        {"kind": "sampled", "regulation": "log_scale"},
        {"kind": "sampled", "regulation": "clip", "bounds": [-1, 1]},
        {"kind": "sampled", "regulation": "clip", "bounds": [-2, 1]},
    ]
    trainers = (make_trainer(loss=loss, batch_size=48) for loss in settings)
    assert len({trainer.step(1)["loss"] for trainer in trainers}) == len(settings)


@pytest.mark.parametrize("kind", ["reverse_kl", "sampled"])
def test_a_base_student_learns_to_stop_from_a_chat_teacher(recipe, folders, caplog, kind):
    result = train(recipe, student=folders["base"], steps=60, batch_size=64, loss={"kind": kind})
    assert "stops with <eos> and the teacher with <end>" in caplog.text
    assert result.evaluations[0].metrics["eval/cut_off_fraction"] > 0.3
    assert result.evaluations[60].metrics["eval/cut_off_fraction"] < 0.1

    model, tokenizer = saved_model(result.folder), transformers.AutoTokenizer.from_pretrained(result.folder / "model")
    assert (tokenizer.chat_template, tokenizer.eos_token_id) == (TEMPLATE, EOS)
    assert model.generation_config.eos_token_id == [EOS, END]
    chat = [{"role": "user", "content": "xyz"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=9)[0]).endswith("<bot>ok<eos>")


def test_matching_stop_tokens_leaves_what_a_tied_teacher_reads_unchanged(make_trainer, folders):
    teacher = make_trainer(student=folders["base"], device="cpu").pair.teacher
    original = transformers.AutoModelForCausalLM.from_pretrained(folders["teacher"]).get_input_embeddings().weight
    assert torch.equal(teacher.module.get_input_embeddings().weight, original)
    assert torch.equal(teacher.head.weight[[EOS, END]], original[[END, EOS]])


def test_of_several_stop_tokens_the_one_in_use_is_found(make_trainer, folders):
    first = make_trainer(student=folders["base"], steps=30).run()
    assert make_trainer(student=first.folder / "model").pair.stop_ids == [EOS, END]

    teacher = transformers.AutoModelForCausalLM.from_pretrained(folders["teacher"])
    teacher.generation_config.eos_token_id = [EOS, END]
    listed = save(Path("listed"), teacher, make_tokenizer(chat=True))
    assert make_trainer(student=listed).pair.stop_ids == [END, EOS]


def test_held_out_kl_is_exact_reverse_kl_whatever_the_loss(make_trainer):
    trainer = make_trainer(loss={"kind": "jsd", "temperature": 3}, device="cpu", micro_batch_tokens=20)
    drawn, sampler = [], trainer.experiment.sampler
    trainer.experiment.sampler = type(
        "Recorder", (), {"sample": lambda _, *a: drawn.append(sampler.sample(*a)) or drawn[-1]}
    )()
    result = trainer.run()
    p, q = (
        torch.cat([own_logprobs(m.module, r) for r in drawn[-1]]) for m in (trainer.pair.student, trainer.pair.teacher)
    )
    assert result.evaluations[2].metrics["eval/kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), 1e-4)


def test_training_uses_the_sampled_ids_and_not_their_text(make_trainer):
    trainer, seen = make_trainer(), []
    response = (TOKENS.index("a"), TOKENS.index("b"), END)
    assert tuple(trainer.pair.tokenizer.encode(trainer.pair.tokenizer.decode(list(response)))) != response
    prompt = trainer.experiment.prompts[0]
    trainer.experiment.sampler = type("Fixed", (), {"sample": lambda _, prompts, seed: [Rollout(prompt, response)]})()
    for model in (trainer.pair.student, trainer.pair.teacher):
        model.module.get_input_embeddings().register_forward_hook(lambda _, ids, out: seen.extend(ids[0].tolist()))
    trainer.step(1)
    assert seen == [[*prompt.ids, *response[:-1]]] * 2


def test_a_tiny_rate_moves_the_weights_of_a_bf16_checkpoint(make_trainer):
    student = save(Path("bf16"), make_module().bfloat16(), make_tokenizer(chat=True))
    trainer = make_trainer(student=student, precision="bf16", optimizer={"lr": 1e-6})
    before = weights(trainer.pair.student.module)
    assert (weights(saved_model(trainer.run().folder)) != before).float().mean() > 0.9


def test_heads_padded_to_different_sizes_share_the_real_vocabulary(make_trainer):
    student, teacher = (save(Path(f"m{n}"), make_module(vocab_size=n), make_tokenizer(chat=True)) for n in (40, 64))
    trainer = make_trainer(student=student, teacher=teacher)
    assert trainer.pair.student.vocab_size == trainer.pair.teacher.vocab_size == VOCAB
    assert saved_model(trainer.run().folder).config.vocab_size == 40


def test_different_tokenizers_of_equal_size_are_refused(make_trainer, no_weights):
    reordered = make_tokenizer(chat=True, tokens=[*TOKENS[:4], *reversed(TOKENS[4:])])
    with pytest.raises(ValueError, match="different tokenizers: id 4 is 'a'"):
        make_trainer(teacher=save(Path("other"), make_module(), reordered))


def test_a_teacher_may_have_added_tokens(make_trainer):
    tokenizer = make_tokenizer(chat=True)
    tokenizer.add_tokens(["<think>"])
    trainer = make_trainer(teacher=save(Path("more"), make_module(vocab_size=40), tokenizer))
    assert trainer.pair.teacher.vocab_size == VOCAB


def test_pickled_weights_are_not_loaded(make_trainer):
    folder = Path(save(Path("pickled"), module := make_module(), make_tokenizer(chat=True)))
    (folder / "model.safetensors").unlink()
    torch.save(module.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"(?s)student 'pickled' cannot be loaded.*safetensors"):
        make_trainer(student=folder)


def test_a_model_that_needs_its_own_code_is_not_loaded(make_trainer):
    Path("custom").mkdir()
    Path("custom/config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Mine"}}))
    with pytest.raises(ValueError, match=r"(?s)teacher 'custom' cannot be loaded.*custom code"):
        make_trainer(teacher="custom")


def test_a_checkpoint_without_a_head_is_refused(make_trainer):
    with pytest.raises(ValueError, match=re.escape("lacks 1 weights, such as lm_head.weight")):
        make_trainer(teacher=save(Path("headless"), make_module().model, make_tokenizer(chat=True)))


def test_the_run_folder(recipe):
    folder = train(recipe, steps=5, eval={"every": 2, "prompts": 3}).folder
    names = {"config.yaml", "metrics.jsonl", "samples.jsonl", "tokens.jsonl", "checkpoints", "model"}
    assert {path.name for path in folder.glob("[!.]*")} == names
    metrics = read_jsonl(folder / "metrics.jsonl")
    assert [row["step"] for row in metrics] == [0, 1, 2, 3, 4, 5]
    assert [row["step"] for row in metrics if "eval/kl" in row] == [0, 2, 4, 5]
    assert all(row.keys() >= {"loss", "grad_norm", "entropy", "cut_off_fraction"} for row in metrics[1:])
    assert [row["step"] for row in read_jsonl(folder / "samples.jsonl")] == [0, 0, 0, 2, 2, 2, 4, 4, 4, 5, 5, 5]


def test_a_run_repeats_from_its_saved_config_into_a_fresh_folder(recipe):
    first = train(recipe, device="cpu").folder
    again, other = train(first / "config.yaml").folder, train(first / "config.yaml", seed=1).folder
    assert [first, again, other] == [Path("runs/tiny"), Path("runs/tiny-2"), Path("runs/tiny-3")]
    assert torch.equal(weights(saved_model(first)), weights(saved_model(again)))
    assert not torch.equal(weights(saved_model(first)), weights(saved_model(other)))


def test_contradictory_generation_settings_do_not_stop_the_save(make_trainer):
    student = save(Path("sloppy"), make_module(), make_tokenizer(chat=True))
    Path(student, "generation_config.json").write_text(json.dumps({"do_sample": False, "temperature": 0.6}))
    assert saved_model(make_trainer(student=student).run().folder).generation_config.eos_token_id == [END]


def test_ctrl_c_keeps_the_trained_weights(make_trainer, monkeypatch):
    trainer = make_trainer(steps=9)
    initial, step = weights(trainer.pair.student.module), trainer.step

    def interrupt_the_third(number):
        if number == 3:
            raise KeyboardInterrupt
        return step(number)

    monkeypatch.setattr(trainer, "step", interrupt_the_third)
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    saved = weights(saved_model(trainer.folder.path))
    assert torch.equal(saved, weights(trainer.pair.student.module))
    assert not torch.equal(saved, initial)


def test_skipped_steps_are_reported_in_valid_json(make_trainer):
    trainer = make_trainer()
    trainer.pair.student.head.weight.register_hook(lambda gradient: gradient * torch.nan)
    result = trainer.run()
    assert "not finite: 2" in result.summary()
    assert read_jsonl(result.folder / "metrics.jsonl")[-1]["grad_norm"] is None
