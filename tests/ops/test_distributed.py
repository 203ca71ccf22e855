"""Two ranks with a tied head give the gradient of one process on the whole batch."""

import copy
import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from oracle import error
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import opdkern
from opdkern.ops import reference

transformers = pytest.importorskip("transformers")


class WithLoss(transformers.LlamaForCausalLM):
    def forward(self, ids, loss):
        return loss(self.model(ids).last_hidden_state, self.head)


def losses(ids, teacher_hidden, teacher_weight, mask, normalizer):
    shared = {"mask": mask, "normalizer": normalizer}
    teacher = teacher_hidden, teacher_weight
    return [
        lambda *student: opdkern.linear_divergence(*student, *teacher, **shared),
        lambda *student: opdkern.linear_divergence(*student, *teacher, max_workspace=8000, **shared),
        lambda *student: opdkern.linear_policy_loss(*student, ids, advantages=teacher_hidden[..., 0], **shared),
    ]


def plain_losses(ids, teacher_hidden, teacher_weight, mask):
    def kl(*student):
        return reference.divergence(reference.logits(*student), (teacher_hidden @ teacher_weight.T).double())[
            mask
        ].mean()

    def policy(*student):
        return -(reference.logprobs(reference.logits(*student), ids)[0] * teacher_hidden[..., 0])[mask].mean()

    return [kl, kl, policy]


def with_head(model):
    # Made before sharding, as a user may.
    model.head = opdkern.Head.of(model)
    return model


def rank_main(rank, rendezvous):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2, timeout=timeout)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    start = WithLoss(transformers.LlamaConfig(vocab_size=51, tie_word_embeddings=True, initializer_range=0.5, **sizes))
    ids, teacher_hidden, teacher_weight = torch.randint(51, (2, 20)), torch.randn(2, 20, 8), torch.randn(51, 8)

    exact = with_head(copy.deepcopy(start).double())
    ddp = torch.nn.parallel.DistributedDataParallel(with_head(copy.deepcopy(start)))
    assert opdkern.Head.of(ddp).weight is ddp.module.model.embed_tokens.weight
    fsdp = with_head(copy.deepcopy(start))
    fully_shard(fsdp.model.layers[0], mesh=mesh)
    fully_shard(fsdp, mesh=mesh, reshard_after_forward=True)
    with pytest.raises(TypeError, match="head's weight is sharded"):
        opdkern.linear_logprobs(torch.randn(2, 16), fsdp.head, ids[0, :2])

    for lengths in ([20, 3], [5, 0]):
        mask, mine = torch.arange(20) < torch.tensor(lengths)[:, None], slice(rank, rank + 1)
        # Ranks' gradients are averaged, so each divides by the mean count.
        fused = losses(ids[mine], teacher_hidden[mine], teacher_weight, mask[mine], sum(lengths) / 2)
        for loss, plain in zip(fused, plain_losses(ids, teacher_hidden, teacher_weight, mask), strict=True):
            wanted = torch.autograd.grad(exact(ids, plain), list(exact.parameters()))
            for model in (ddp, fsdp):
                model.zero_grad()
                model(ids[mine], loss).backward()
                gradients = [p.grad.full_tensor() if model is fsdp else p.grad for p in model.parameters()]
                assert max(error(*pair) for pair in zip(gradients, wanted, strict=True)) < 1e-4
    assert fsdp.lm_head.weight is fsdp.model.embed_tokens.weight
    dist.destroy_process_group()


def test_fsdp2_and_ddp_with_a_tied_head_and_an_empty_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(rank_main, (tmp_path / "rendezvous",), nprocs=2)
