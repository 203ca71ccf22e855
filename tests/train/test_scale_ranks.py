"""Two ranks on gloo against one process. They are started once, and run every case."""

import os
import pickle
import signal
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from coach_fixtures import ScriptedCoach
from tiny_models import make_module, make_tokenizer, read_jsonl, save
from torch.nn.utils import parameters_to_vector

from opdkern.rollout import ranks
from opdkern.rollout.weights import whole
from opdkern.train import Trainer, load_recipe
from opdkern.train.experiments import coach_clients

CPU = torch.device("cpu")
COACH = {"method": "coach", "coach.max_tokens": 8, "coach.url": "http://127.0.0.1:1", "coach.model": "scripted"}
GRADIENT_CASES = {
    "opd": {},
    "opd, a micro-batch a rollout": {"micro_batch_tokens": 1, "loss.reduction": "sequence_mean"},
    "opd, a rank with no tokens": {"batch_size": 1, "memory.teacher": "sharded"},
    "opd, sampled": {"loss.kind": "sampled", "memory.teacher": "offloaded", "batch_size": 5, "micro_batch_tokens": 30},
    "opd, lean": {"memory.offload": True, "memory.activation_checkpointing": True, "student": "tied"},
    "opd, lora": {"lora.rank": 2, "memory.activation_checkpointing": True},
    "coach": COACH | {"general.data": "general.txt", "memory.teacher": "sharded", "micro_batch_tokens": 300},
    "coach, a rank with no tokens": COACH | {"teacher": None, "batch_size": 1},
    "coach, score": COACH | {"teacher": None, "feedback.kind": "score", "samples_per_prompt": 4, "policy.kl_coef": 0.1},
    "align": {"policy.kl_coef": 0.1, "micro_batch_tokens": 50, "credit.theta_min": 1e-6, "credit.theta_max": 1.0},
    "align, a rank with no tokens": {"agent.turns_per_update": 1, "batch_size": 1, "samples_per_prompt": 3},
}


def review(request):
    return f"<score>{1 + sum(map(ord, request[-1]['content'])) % 9}</score><experience>x</experience>"


def build(recipes, name, overrides, **options):
    coach_clients.open_client = lambda *_: ScriptedCoach(review)
    extra = {"matching.encoder": recipes["encoder"], "student": "actor"} if name.startswith("align") else {}
    recipe = recipes["align" if extra else "opd"]
    return Trainer(load_recipe(recipe, **{"device": "cpu"} | extra | overrides), **options)


def gradients_of(trainer, rollouts=None):
    """The step's rollouts, each update's whole gradient, and the metrics. The weights stay as they are."""
    experiment, gradients = trainer.experiment, []
    experiment.start(trainer.folder)
    own = experiment.sample(1, 0)
    rollouts = own if rollouts is None else rollouts
    experiment.sample, experiment.finish_step = lambda *_: rollouts, lambda _: {}
    if hasattr(experiment, "player"):
        experiment._in_mini_batches(rollouts, 0)

    def record():
        weights = trainer.optimizer.parameters.values()
        gradients.append(parameters_to_vector(whole(weight.grad, torch.float32, CPU) for weight in weights))

    trainer.optimizer.adamw.step = record
    metrics = trainer.step(1)
    experiment.close()
    return rollouts, torch.stack(gradients), metrics


def trained(trainer):
    return parameters_to_vector(whole(w, torch.float32, CPU) for w in trainer.optimizer.parameters.values())


def state_of(trainer):
    return {name: whole(tensor, torch.float32, CPU) for name, tensor in trainer.progress._tensors().items()}


def rank_main(rank, recipes):
    torch.set_num_threads(1)
    patience = timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{Path.cwd()}/rendezvous", patience, world_size=2, rank=rank)
    found = {name: gradients_of(build(recipes, name, case)) for name, case in GRADIENT_CASES.items()}

    found["resumed from one"] = state_of(build(recipes, "opd", {"output": "one", "steps": 3}, resume=True))
    for name, case in (("whole", {}), ("lora", {"lora.rank": 2}), ("bf16", {"precision": "bf16"})):
        (trainer := build(recipes, "opd", {"output": name, "steps": 3} | case)).run()
        found[name] = state_of(trainer)
    build(recipes, "align", {"output": "agent", "imitation.updates": 2, "policy.kl_coef": 0.1}).run()
    build(recipes, "coach", COACH | {"output": "coached", "teacher": None, "feedback.refresh_every": 1}).run()

    trainer = build(recipes, "opd", {"output": "stopped", "steps": 3})
    sample = trainer.experiment.sample

    def terminate_one_rank(step, seed):
        if (step, ranks.index()) == (2, 1):
            os.kill(os.getpid(), signal.SIGTERM)
        return sample(step, seed)

    trainer.experiment.sample = terminate_one_rank
    with pytest.raises(SystemExit, match="143"):
        trainer.run()
    (trainer := build(recipes, "opd", {"output": "stopped", "steps": 3}, resume=True)).run()
    found["stopped"] = state_of(trainer)
    Path(f"found-{rank}").write_bytes(pickle.dumps(found))
    dist.destroy_process_group()


def test_two_ranks_train_as_one_does(recipe, align_recipe, small_models, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/proc").exists() else "lo0")
    monkeypatch.setattr(coach_clients, "open_client", None)
    recipes = {"opd": recipe, "align": align_recipe, "encoder": small_models[1]}
    Path("general.txt").write_text("ghi\njk\nlmno\n")
    long = {"max_position_embeddings": 2048}
    save(Path("tied"), make_module("qwen3", **long), make_tokenizer(chat=True))
    recipe.write_text(recipe.read_text() + "prompts: {max_tokens: 20}\n")
    warm_up = {"imitation.updates": 40, "imitation.rate": 0.02, "student": small_models[0], "output": "warm"}
    (build(recipes, "align", warm_up).run().folder / "model").rename("actor")
    (one := build(recipes, "opd", {"output": "one"})).run()

    torch.multiprocessing.spawn(rank_main, (recipes,), nprocs=2)
    first, second = (pickle.loads(Path(f"found-{rank}").read_bytes()) for rank in range(2))

    for name, case in GRADIENT_CASES.items():
        rollouts, gradients, metrics = first[name]
        assert [r.response for r in rollouts] == [r.response for r in second[name][0]], name
        plain = {key: value for key, value in case.items() if not key.startswith(("memory.", "micro_batch"))}
        _, wanted, wanted_metrics = gradients_of(build(recipes, name, plain), rollouts)
        assert (gradients - wanted).norm() < 2e-4 * wanted.norm(), name
        for metric in ("loss", "grad_norm", "entropy"):
            assert metrics[metric] == pytest.approx(wanted_metrics[metric], rel=1e-3, abs=1e-5), name

    def assert_same(state, other):
        assert state.keys() == other.keys()
        assert all(torch.equal(state[name], other[name]) for name in state)

    assert_same(first["resumed from one"], state_of(one))
    assert_same(first["stopped"], first["whole"])
    for name, case in (("whole", {}), ("lora", {"lora.rank": 2}), ("bf16", {"precision": "bf16"})):
        assert [row["step"] for row in read_jsonl(Path(name, "metrics.jsonl"))] == [0, 1, 2, 3]
        alone = build(recipes, "opd", {"output": name, "steps": 4} | case, resume=True)
        assert_same(state_of(alone), first[name])
        assert alone.run().evaluations.keys() == {0, 3, 4}
