"""On-policy distillation: the student samples, and moves towards the teacher's distribution at each of its tokens."""

import torch
from rollouts import encode, load, parse_options, sample, states

import opdkern

options = parse_options(
    __doc__, lr=1e-4, student="HuggingFaceTB/SmolLM2-135M", teacher="HuggingFaceTB/SmolLM2-135M-Instruct"
)
student, teacher, prompts = load(options.student), load(options.teacher), encode(options.teacher)
student.generation_config = teacher.generation_config  # A base model must stop where its chat teacher does.
optimizer = torch.optim.AdamW(student.parameters(), lr=options.lr)

for step in range(options.steps):
    tokens, mask = sample(student, prompts, options.tokens)
    with torch.no_grad():
        target = states(teacher, prompts, tokens)
    hidden = states(student, prompts, tokens)
    loss = opdkern.linear_divergence(hidden, opdkern.Head.of(student), target, opdkern.Head.of(teacher), mask=mask)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: reverse KL {loss.item():.3f}")
