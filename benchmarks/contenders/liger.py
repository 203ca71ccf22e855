"""Liger-Kernel. Where it has no such loss, a plain objective runs on its log-probs."""

import torch
from torch import Tensor

from benchmarks.losses import BETAS, CLIP, OBJECTIVES, Forward
from benchmarks.states import Batch, as_sequences


def chunked(loss: str) -> Forward:
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss
    from liger_kernel.chunked_loss.fused_linear_ppo import LigerFusedLinearPPOBase

    def policy(b: Batch) -> Tensor:
        tokens = as_sequences(b.tokens)
        # One chunk: its log-probs are tiled anyway, and every further chunk adds a whole weight gradient.
        grpo = LigerFusedLinearGRPOLoss(
            beta=0.0, use_ref_model=False, chunk_size=len(tokens), epsilon_low=CLIP, epsilon_high=CLIP
        )
        mask, advantages, old = torch.ones_like(tokens), as_sequences(b.advantages)[:, 0], as_sequences(b.old_logprobs)
        return grpo(as_sequences(b.hidden), b.weight, tokens, mask, advantages, old_per_token_logps=old)[0]

    def on_logprobs(b: Batch) -> Tensor:
        logprobs = LigerFusedLinearPPOBase.chunk_forward(b.hidden[None], b.weight, b.tokens[None])[0]
        return OBJECTIVES[loss](logprobs, b).mean()

    if loss in BETAS:
        return chunked_divergence(loss)
    return policy if loss == "policy" else on_logprobs


def chunked_divergence(loss: str, **options: int) -> Forward:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    jsd = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=BETAS[loss], **options)
    return lambda b: jsd(b.hidden, b.weight, b.teacher_hidden, b.teacher_weight, b.tokens)


def scaled_cross_entropy(loss: str) -> Forward:
    """CuTe kernels on Hopper and Blackwell; elsewhere, Liger's port of verl's chunked log-probs."""
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction as Nll

    return lambda b: OBJECTIVES[loss](-Nll.apply(b.hidden, b.weight, b.tokens), b).mean()


def triton(loss: str) -> Forward:
    from liger_kernel.transformers.fused_linear_jsd import LigerFusedLinearJSD
    from liger_kernel.transformers.grpo_loss import triton_grpo_loss
    from liger_kernel.transformers.jsd import LigerJSD

    def policy(b: Batch) -> Tensor:
        # It wants logits for one more position than it scores.
        logits = torch.nn.functional.pad(as_sequences(b.hidden), (0, 0, 0, 1)) @ b.weight.T
        old, tokens = as_sequences(b.old_logprobs), as_sequences(b.tokens)
        advantages = as_sequences(b.advantages)[:, 0].contiguous()
        options = {"temperature": 1.0, "beta": 0.0, "eps_low": CLIP, "eps_high": CLIP}
        return triton_grpo_loss(logits, old, None, tokens, advantages, **options)[0].mean()

    if loss == "policy":
        return policy
    if loss == "logits_kl":
        jsd = LigerJSD(beta=BETAS["reverse_kl"])
        return lambda b: jsd(*(each.log_softmax(-1, dtype=torch.float32) for each in (b.logits, b.teacher_logits)))
    fused = LigerFusedLinearJSD(jsd_beta=BETAS[loss])
    return lambda b: fused(b.hidden, b.weight, b.teacher_hidden, b.teacher_weight, None)
