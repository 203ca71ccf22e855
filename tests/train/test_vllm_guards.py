import re
import sys
from pathlib import Path

import pytest
import torch
import vllm_stand_in
from tiny_models import VOCAB, make_model, make_module, make_rollouts, make_tokenizer, own_token_logprobs, save
from torch.nn.utils import parameters_to_vector

from opdkern.methods import SampledOPD
from opdkern.methods.policy import PolicyLoss
from opdkern.rollout import LocalTeacher
from opdkern.rollout.endpoint import ServerError
from opdkern.train import engines
from opdkern.train.update import accumulate

pytest.importorskip("openai")
KEY = "sk-made-up-for-this-test"
SHORT = {"prompts.max_tokens": 20}


@pytest.fixture
def server(folders, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with vllm_stand_in.Server(folders["teacher"], logprobs_mode="processed_logprobs") as server:
        yield server


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", vllm_stand_in)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setattr(engines, "join_ranks", lambda _: None)


@pytest.mark.parametrize("kind", ["opd", "policy", "policy after an update"])
def test_sampled_token_losses_are_weighted_by_the_capped_ratio(kind):
    student, teacher, rollouts, losses, gaps = make_model(), make_model(seed=1), [], [], []
    for rollout in make_rollouts():
        own = own_token_logprobs(student.module, rollout)
        old = own.detach() + (0.1 if kind == "policy after an update" else 0)
        drift = torch.linspace(-1, 1, len(own))
        advantages = (own_token_logprobs(teacher.module, rollout) - own).detach()
        notes = {"sampler_logprobs": old - drift, "max_importance": torch.full_like(own, 1.5), "advantages": advantages}
        notes |= {"old_logprobs": old} if kind == "policy after an update" else {}
        rollouts.append(rollout.with_notes(**{name: values.float() for name, values in notes.items()}))
        losses.append(-drift.exp().clamp(max=1.5) * advantages * (own - old).exp())
        gaps.append(drift.abs())
    expected = parameters_to_vector(torch.autograd.grad(torch.cat(losses).mean(), list(student.module.parameters())))

    if kind == "opd":
        method = SampledOPD(LocalTeacher(teacher, 20), temperature=1.0, sampling_temperature=1.0)
        rollouts = method.annotate(rollouts)
    else:
        method = type("Policy", (), {"loss": PolicyLoss(1.0, 0.2, 3.0, 0.0, 0.0)})
    metrics = accumulate(student, method, rollouts, 20)
    gradient = parameters_to_vector(weight.grad for weight in student.module.parameters())
    assert (gradient - expected).norm() < 1e-4 * expected.norm()
    assert metrics["sampler_gap"] == pytest.approx(torch.cat(gaps).mean().item(), rel=1e-4)


def test_the_cap_is_a_setting_and_the_engine_sleeps_through_the_update(make_trainer, stand_in):
    trainer = make_trainer(sampler={"engine": "vllm", "max_importance": 3}, batch_size=2, **SHORT)
    llm, asleep = trainer.experiment.engine.llm, []
    assert llm.asleep  # a resume or a warm-up may change the weights before the first sample
    trainer.optimizer.adamw.register_step_pre_hook(lambda *_: asleep.append(set(llm.asleep)))
    trainer.step(1)
    assert asleep == [{"weights", "kv_cache"}]
    assert all((trace.rollout.notes["max_importance"] == 3).all() for trace in trainer.traces)


def test_an_engine_that_misses_a_weight_is_refused(make_trainer, folders, stand_in, monkeypatch):
    reload = vllm_stand_in.LLM.reload_weights
    monkeypatch.setattr(
        vllm_stand_in.LLM, "reload_weights", lambda llm, weights_iterator: reload(llm, list(weights_iterator)[:-1])
    )
    with pytest.raises(ValueError, match="vLLM does not reproduce the student"):
        make_trainer(student=folders["teacher"], sampler={"engine": "vllm"})


def test_too_little_room_for_a_sequence_is_refused(make_trainer, stand_in):
    with pytest.raises(ValueError, match=r"room for sequences of 25 tokens.*allow 26.*sampler\.memory"):
        make_trainer(sampler={"engine": "vllm", "engine_options": {"max_model_len": 25}}, **SHORT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler.memory": 0.2}, "no effect when sampler.engine is transformers"),
        ({"sampler.engine": "vllm", "sampler.retries": 0}, "no effect when sampler.url is not set"),
        ({"sampler.engine": "vllm", "sampler.memory": 1}, "share below 1"),
        ({"sampler.engine": "vllm", "sampling.temperature": 3}, "vLLM allows 2"),
        ({"sampler.engine": "vllm", "sampler.engine_options": {"trust_remote_code": True}}, "cannot set trust_remote"),
        ({"sampler.url": "URL", "sampler.memory": 0.2}, "no effect when sampler.url is set"),
        ({"sampler.url": "URL", "sampler.weights_folder": "missing"}, "not a folder to write to"),
        ({"sampler.url": "URL", "teacher_server.url": "URL"}, "are one server"),
        ({"sampler.url": f"http://me:{KEY}@127.0.0.1/v1"}, "sampler.url must be a base URL"),
        ({"sampler.url": "URL", "sampler.key_variable": KEY}, "not the key itself"),
        ({"sampler.url": "URL", "sampler.key_variable": "AN_UNSET_KEY"}, "the server needs a key"),
        ({"teacher_server.top_k": 5}, "no effect when teacher_server.url is not set"),
        ({"teacher_server.url": "URL", "loss.temperature": 2}, "no effect when the teacher is served"),
        ({"teacher_server.url": "URL", "memory.teacher": "offloaded"}, "no effect when the teacher is served"),
        ({"teacher_server.url": "URL", "teacher_server.tail": "cut"}, "needs loss.kind forward_kl"),
        ({"teacher_server.url": "URL", "teacher_server.max_loss": 1}, "no effect when the tail is a bucket"),
        ({"teacher_server.url": "URL", "teacher_server.top_k": 99}, f"the vocabulary has {VOCAB} tokens"),
        ({"teacher_server.url": "URL", "teacher_server.top_k": 21}, "greater than max allowed: 20"),
        ({"teacher_server.url": "URL", "teacher_server.model": "other"}, "not other"),
        ({"teacher_server.url": "URL", "prompts.max_tokens": 122}, "is 128, and this run may need 129"),
    ],
)
def test_bad_settings_are_named_before_any_weights_load(server, make_trainer, no_weights, settings, message):
    settings = {name: server.url if value == "URL" else value for name, value in settings.items()}
    with pytest.raises(ValueError, match=re.escape(message)) as error:
        make_trainer(**SHORT | settings)
    assert KEY not in str(error.value)


@pytest.mark.parametrize(
    ("section", "path", "answer", "message"),
    [
        ("sampler", "/reset_prefix_cache", (404, {}), "VLLM_SERVER_DEV_MODE=1"),
        ("sampler", "/reset_prefix_cache", (200, {"success": False}), "cannot empty its prefix cache"),
        ("sampler", "/v1/models", (200, {"data": [{"id": "m"}]}), "not what vLLM gives"),
        ("sampler", "/v1/models", (401, {"error": KEY}), "check sampler.key_variable"),
        ("teacher_server", "/tokenize", (200, {"tokens": [1]}), "does not have the tokenizer"),
        ("teacher_server", "/v1/completions", (200, {"choices": [{"prompt_logprobs": [None]}]}), "not what vLLM gives"),
        ("teacher_server", "/v1/completions", (500, {"error": {"message": f"bad {KEY}"}}), r"HTTP 500: bad \[key\]"),
    ],
)
def test_an_unfit_server_is_named_first(server, make_trainer, no_weights, monkeypatch, section, path, answer, message):
    monkeypatch.setenv("SERVER_KEY", KEY)
    server.overrides[path] = answer
    with pytest.raises(ValueError, match=message) as error:
        make_trainer(**SHORT, **{section: {"url": server.url, "key_variable": "SERVER_KEY", "retries": 0}})
    assert server.keys == {f"Bearer {KEY}"}
    assert KEY not in str(error.value)


def test_a_server_whose_log_probs_ignore_the_temperature_is_refused(server, make_trainer, no_weights):
    server.llm.processed = False
    with pytest.raises(ValueError, match="--logprobs-mode processed_logprobs"):
        make_trainer(sampler={"url": server.url})


def test_a_server_that_fails_later_costs_no_training_and_leaves_no_files(server, make_trainer, folders):
    (shared := Path("shared")).mkdir()
    sampler = {"url": server.url, "weights_folder": "shared", "retries": 0}
    trainer = make_trainer(student=folders["teacher"], sampler=sampler, batch_size=2, **{"eval.prompts": 0})
    trainer.optimizer.adamw.register_step_post_hook(lambda *_: server.overrides.update({"/collective_rpc": (500, {})}))
    with pytest.raises(ServerError, match=r"HTTP 500.*sampler\.weights_folder"):
        trainer.run()
    assert (trainer.folder.path / "model" / "model.safetensors").exists()
    assert not any(shared.iterdir())


def test_a_served_teachers_padding_is_never_listed(make_trainer, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    module = make_module(seed=1, vocab_size=2 * VOCAB)
    with vllm_stand_in.Server(save(Path("padded").absolute(), module, make_tokenizer(chat=True))) as server:
        teacher = make_trainer(teacher=server.name, teacher_server={"url": server.url}, **SHORT).pair.teacher
        rollouts = make_rollouts()
        scores = teacher.scores(rollouts, 8)
    for rollout, (_, ids, logprobs) in zip(rollouts, scores, strict=True):
        assert all(len(set(row)) == 8 and max(row) < VOCAB for row in ids.tolist())
        assert (logprobs.exp().sum(-1) < 1).all()
        own = module(torch.tensor([rollout.prompt.ids])).logits[0, -1].log_softmax(-1)
        listed = [token for token in own.topk(8).indices.tolist() if token < VOCAB]
        assert ids[0, : len(listed)].tolist() == listed
        torch.testing.assert_close(logprobs[0, : len(listed)], own[listed].detach())
