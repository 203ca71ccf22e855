"""An objective of your own: REINFORCE with an entropy bonus. The toy reward is the share of even token ids."""

from functools import partial

import torch
from rollouts import encode, load, parse_options, sample, states

import opdkern


def reinforce(advantages: torch.Tensor, logprobs: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
    """Any PyTorch on [responses, tokens] tensors that gives a loss for each token."""
    return -advantages[:, None] * logprobs - 0.001 * entropy


options = parse_options(__doc__, lr=2e-5, student="HuggingFaceTB/SmolLM2-135M-Instruct")
model, prompts = load(options.student), encode(options.student)
head = opdkern.Head.of(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)

for step in range(options.steps):
    tokens, mask = sample(model, prompts, options.tokens)
    rewards = (mask & (tokens % 2 == 0)).sum(1) / mask.sum(1)
    objective = partial(reinforce, rewards - rewards.mean())
    hidden = states(model, prompts, tokens)
    opdkern.linear_token_loss(hidden, head, tokens, objective, with_entropy=True, mask=mask).backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: reward {rewards.mean():.3f}")
