"""Context distillation: a model learns to answer, unprompted, as its frozen copy does after two examples."""

import copy

import torch
from rollouts import encode, load, parse_options, sample, states

import opdkern

CONTEXT = [
    {"role": "user", "content": "Why do leaves fall?"},
    {"role": "assistant", "content": "To save water."},
    {"role": "user", "content": "What is a comet?"},
    {"role": "assistant", "content": "A ball of ice."},
]

options = parse_options(__doc__, lr=1e-4, student="HuggingFaceTB/SmolLM2-135M-Instruct")
student = load(options.student)
teacher = copy.deepcopy(student).requires_grad_(False)
plain, informed = encode(options.student), encode(options.student, CONTEXT)
optimizer = torch.optim.AdamW(student.parameters(), lr=options.lr)

for step in range(options.steps):
    tokens, mask = sample(student, plain, options.tokens)
    # The prompts differ in length; the states of the same response line up.
    hidden, target = states(student, plain, tokens), states(teacher, informed, tokens)
    loss = opdkern.linear_divergence(hidden, opdkern.Head.of(student), target, opdkern.Head.of(teacher), mask=mask)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: {mask.sum(1).float().mean():.1f} tokens an answer, reverse KL {loss.item():.3f}")
