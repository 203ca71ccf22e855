"""Each test runs against the stand-in, and against the real vLLM where that is installed."""

import itertools
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
import vllm_stand_in
import yaml
from align_fixtures import save_encoder
from coach_fixtures import ScriptedCoach, block
from tiny_models import END, EOS, VOCAB, own_logprobs, own_token_logprobs, read_jsonl
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from vllm_fixtures import ENVIRONMENT, SMALL, real_server, save_model

from opdkern.rollout import Rollout, StudentSampler
from opdkern.tasks.prompts import Prompt
from opdkern.train import Trainer, engines, load_recipe
from opdkern.train.experiments import coach_clients
from opdkern.train.teachers import kl_meter
from opdkern.train.update import accumulate

pytest.importorskip("openai")
HAS_VLLM = find_spec("vllm") is not None
IN_PROCESS = {"engine": "vllm", "engine_options": SMALL}


@pytest.fixture(scope="module", params=["stand-in", "real"])
def real(request):
    if request.param == "real" and not HAS_VLLM:
        pytest.skip("needs vLLM")
    return request.param == "real"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The student is a base model with a tied and padded head. The teacher stops with another token."""
    root = tmp_path_factory.mktemp("vllm")
    return {
        "student": save_model(root / "student", chat=False, vocab_size=VOCAB + 32),
        "teacher": save_model(root / "teacher", "llama", seed=1),
    }


@pytest.fixture(scope="module")
def urls(real, models, tmp_path_factory):
    options = {"student": {"logprobs_mode": "processed_logprobs"}, "teacher": {"max_logprobs": VOCAB}}
    with ExitStack() as servers:

        def start(role):
            if real:
                log = tmp_path_factory.mktemp("log") / role
                return servers.enter_context(real_server(models[role], log, dtype="float32", **options[role]))
            return servers.enter_context(vllm_stand_in.Server(models[role], **options[role])).url

        yield {role: start(role) for role in models}


@pytest.fixture(params=["in-process", "server"])
def sampler(request, urls):
    return IN_PROCESS if request.param == "in-process" else {"url": urls["student"]}


@pytest.fixture
def make_trainer(real, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    if not real:
        monkeypatch.setitem(sys.modules, "vllm", vllm_stand_in)
        monkeypatch.setattr(engines, "join_ranks", lambda _: None)
    Path("prompts.txt").write_text("\n".join(map("".join, itertools.product("cdef", repeat=3))))
    settings = models | {"data": "prompts.txt", "steps": 2, "batch_size": 4, "precision": "fp32"}
    settings |= {"sampling": {"max_tokens": 5}, "optimizer": {"lr": 0.02}, "prompts": {"max_tokens": 200}}
    Path("tiny.yaml").write_text(yaml.safe_dump(settings | {"eval": {"prompts": 2}}))
    return lambda **overrides: Trainer(load_recipe("tiny.yaml", **overrides))


def gap(trainer, prompts, temperature=1.0):
    """The largest error of the sampler's log-probs, against the student's own forward pass."""
    rollouts = StudentSampler(trainer.experiment.engine, 3, temperature).sample(prompts, 0)
    own = [own_token_logprobs(trainer.pair.student.module, rollout, temperature) for rollout in rollouts]
    return (torch.cat(own) - torch.cat([r.notes["sampler_logprobs"] for r in rollouts])).abs().max().item()


def test_samples_come_from_the_updated_weights_and_from_no_older_cache(make_trainer, sampler):
    trainer = make_trainer(sampler=sampler)
    engine, module = trainer.experiment.engine, trainer.pair.student.module
    assert module.lm_head.weight is module.model.embed_tokens.weight
    # Long enough to fill blocks of the prefix cache.
    prompts = [Prompt([], ids=p.ids * 40) for p in trainer.experiment.prompts[:3]]
    assert gap(trainer, prompts) < 1e-3
    trainer.step(1)
    assert gap(trainer, prompts) < 1e-3

    # Token 19 is not in the prompts, so at the first position only the head can show its row's change.
    with torch.no_grad():
        module.lm_head.weight[19] = module.model(torch.tensor([prompts[0].ids])).last_hidden_state[0, -1]
    assert engine.sample(prompts[:1], 0, max_tokens=1, temperature=0)[0].response != (19,)
    engine.sleep()
    engine.wake()
    assert engine.sample(prompts[:1], 0, max_tokens=1, temperature=0)[0].response == (19,)
    engine.close()


def test_samples_follow_the_whole_distribution_at_the_temperature(make_trainer, sampler):
    trainer = make_trainer(sampler=sampler)
    prompt, engine = trainer.experiment.prompts[0], trainer.experiment.engine
    assert gap(trainer, [prompt] * 4, temperature=0.5) < 1e-3

    drawn = StudentSampler(engine, 1, 1.5).sample([prompt] * 150, 7)
    counts = torch.tensor([rollout.response[0] for rollout in drawn]).bincount(minlength=VOCAB)
    expected = 150 * own_logprobs(trainer.pair.student.module, drawn[0], 1.5)[0].exp()
    assert len(counts) == VOCAB  # half of the head is padding
    assert ((counts - expected) ** 2 / expected).sum() < 70  # chi-squared, with 31 degrees of freedom

    first, again, other = (StudentSampler(engine, 12, 1.0).sample([prompt] * 8, seed) for seed in (1, 1, 2))
    assert [r.response for r in first] == [r.response for r in again] != [r.response for r in other]
    for rollout in first + other:
        assert not {EOS, END} & set(rollout.response[:-1])
        assert rollout.stopped == (rollout.response[-1] in (EOS, END))
        assert rollout.stopped or len(rollout.response) == 12
    assert {rollout.stopped for rollout in first + other} == {True, False}
    engine.close()


def test_experts_reach_vllm_under_their_checkpoint_names(make_trainer, real):
    if real and not torch.cuda.is_available():
        pytest.skip("vLLM's CPU back end does not repack experts that it reloads")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    trainer = make_trainer(student=save_model(Path("moe"), "qwen3_moe", **experts), sampler=IN_PROCESS)
    trainer.step(1)
    assert gap(trainer, trainer.experiment.prompts[:4]) < 1e-3
    trainer.experiment.engine.close()


def test_adapters_reach_vllm_merged(make_trainer):
    pytest.importorskip("peft")
    trainer = make_trainer(sampler=IN_PROCESS, lora={"rank": 2})
    trainer.step(1)
    assert gap(trainer, trainer.experiment.prompts[:4]) < 1e-3
    trainer.experiment.engine.close()


@pytest.mark.parametrize("method", ["exact", "sampled", "coach", "score", "align"])
def test_each_method_trains_and_logs_the_gap(make_trainer, models, sampler, monkeypatch, method):
    def review(request):
        return f"<score>{1 + len(block(request, 'response')) % 9}</score><experience>d</experience>"

    monkeypatch.setattr(coach_clients, "open_client", lambda *_: ScriptedCoach(review))
    Path("teacher.txt").write_text("$context$prompt")
    coached = {"method": "coach", "teacher": None, "coach": {"model": models["teacher"], "max_tokens": 8}}
    settings = {
        "exact": {"sampling.temperature": 0.7},
        "sampled": {"loss.kind": "sampled"},
        "coach": coached | {"templates.teacher": "teacher.txt"},
        "score": coached | {"feedback.kind": "score", "samples_per_prompt": 3},
        "align": {"method": "align", "teacher": None, "data": None, "samples_per_prompt": 3, "batch_size": 2},
    }[method]
    if method == "align":
        tokenizer = transformers.AutoTokenizer.from_pretrained(models["teacher"])
        encoder = save_encoder(Path("encoder"), "bert", {"pooling_mode": "mean"}, tokenizer)
        settings |= {"environment": {"name": "align_fixtures:Corridor", "workers": 1}, "sampling.max_tokens": 7}
        settings |= {"matching": {"encoder": encoder, "teacher_tokens": 3}, "imitation": {"updates": 30, "rate": 0.02}}
        settings |= {"eval.prompts": 0}
    steps = [
        row
        for row in read_jsonl(make_trainer(sampler=sampler, **settings).run().folder / "metrics.jsonl")
        if row["step"]
    ]
    assert len(steps) == 2
    assert steps[0]["grad_norm"] > 0
    for row in steps:
        assert row["sampler_gap"] < 1e-3
        if method in ("sampled", "score", "align"):
            assert row["importance_weights"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("loss", [{"kind": "sampled"}, {}, {"kind": "forward_kl"}, {"kind": "jsd", "beta": 0.2}])
def test_a_served_teacher_that_lists_every_token_teaches_as_a_local_one(make_trainer, urls, loss):
    results = []
    for teacher_server in ({}, {"url": urls["teacher"], "top_k": VOCAB}):
        trainer = make_trainer(loss=loss, teacher_server=teacher_server)
        student, method, prompts = trainer.pair.student, trainer.experiment.method, trainer.experiment.prompts
        assert trainer.pair.stop_ids == [EOS, END]
        # Both stop tokens, which trade places, and a prompt of the teacher's own.
        rollouts = [
            Rollout(prompts[0], (7, 8, EOS)),
            Rollout(prompts[1], (END,)),
            Rollout(prompts[2], (9, 9, 5), False, teacher_prompt=prompts[3].ids * 2),
        ]
        metrics = accumulate(student, method, method.annotate(rollouts), 100)
        gradient = parameters_to_vector(weight.grad for weight in student.module.parameters())
        results.append((metrics["loss"], metrics["raw_advantages"], gradient))
    assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("tail", ["bucket", "cut"])
def test_the_divergence_from_a_served_teachers_top_k(make_trainer, urls, tail):
    limits = {"logprob_floor": -3, "max_loss": 0.5} if tail == "cut" else {}
    served = {"url": urls["teacher"], "top_k": 4, "tail": tail, **limits}
    local, trainer = make_trainer().pair, make_trainer(teacher_server=served, loss={"kind": "forward_kl"})
    rollouts = trainer.experiment.sampler.sample(trainer.experiment.prompts[:6], 0)
    p, q = (torch.cat([own_logprobs(m.module, r) for r in rollouts]).detach() for m in (local.student, local.teacher))
    top_q, ids = q.topk(4)
    top_p = p.gather(-1, ids)
    all_p, all_q = (torch.cat([top, (-top.exp().sum(-1, keepdim=True)).log1p()], -1) for top in (top_p, top_q))

    def measure(method):
        return accumulate(trainer.pair.student, method, method.annotate(rollouts), 100)["loss"]

    if tail == "cut":
        top_p, top_q = top_p.clamp(min=-3), top_q.clamp(min=-3)
        expected = (top_q.exp() * (top_q - top_p)).sum(-1).clamp(0, 0.5)
    else:
        expected = (all_q.exp() * (all_q - all_p)).sum(-1)
    assert measure(trainer.experiment.method) == pytest.approx(expected.mean().item(), rel=1e-3)
    bound = measure(kl_meter(trainer.pair.teacher))
    assert bound == pytest.approx((all_p.exp() * (all_p - all_q)).sum(-1).mean().item(), rel=1e-3)
    assert 0 < bound < (p.exp() * (p - q)).sum(-1).mean()


def test_a_run_with_both_models_served_lowers_the_held_out_kl(make_trainer, urls):
    servers = {"sampler.url": urls["student"], "teacher_server.url": urls["teacher"]}
    evaluations = make_trainer(steps=6, batch_size=8, **servers, **{"eval.prompts": 8}).run().evaluations
    assert evaluations[6].metrics["eval/kl"] < 0.8 * evaluations[0].metrics["eval/kl"]
