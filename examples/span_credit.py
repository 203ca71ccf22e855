"""Span credit on a toy game that needs only torch: set a lock's dials, one a turn, and learn only the final score."""

import torch

import opdkern

DIALS, DIGITS, VOCAB, ROLLOUTS, WIDTH = 6, 2, 10, 8, 32
torch.manual_seed(0)
code = torch.randint(VOCAB, (DIALS, DIGITS))
# The policy has a hidden state for each digit of each dial. The teacher has been told the code.
body, head = torch.nn.Parameter(torch.randn(DIALS, DIGITS, WIDTH)), torch.nn.Parameter(torch.zeros(VOCAB, WIDTH))
teacher = (2.0 * torch.nn.functional.one_hot(code, VOCAB)).log_softmax(-1)
optimizer = torch.optim.Adam([body, head], lr=0.02)
lengths, token_counts = [[DIALS] * ROLLOUTS], torch.full((ROLLOUTS * DIALS,), DIGITS)

for step in range(30):
    dials = torch.rand(ROLLOUTS, DIALS).argsort().flatten()  # Each rollout meets the dials in its own order.
    hidden = body[dials]
    with torch.no_grad():
        tokens = torch.distributions.Categorical(logits=hidden @ head.T).sample()
        logprobs = opdkern.linear_logprobs(hidden, head, tokens)
    rewards = (tokens == code[dials]).view(ROLLOUTS, -1).float().mean(1)

    # With language models, these embed the student's and the teacher's thinking at each turn.
    thinking = hidden.detach().flatten(1)
    matches = opdkern.match_turns(thinking, thinking, lengths)
    # The teacher scores each turn's tokens in that turn's context, and in those of the turns that match it.
    own = teacher[dials[:, None], range(DIGITS), tokens]
    cross = teacher[dials[matches.sources.T, None], range(DIGITS), tokens]
    gaps = opdkern.rectify_gaps(logprobs, own, cross, token_counts, weights=matches.weights, alpha=matches.alpha)

    outcome, _ = opdkern.outcome_advantages(rewards, lengths)
    advantages = opdkern.span_credit(gaps, token_counts, lengths, advantages=outcome, distance=matches.distance)
    opdkern.linear_policy_loss(hidden, head, tokens, advantages=advantages).backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: share of digits right {rewards.mean():.3f}")
