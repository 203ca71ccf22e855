# The GRPO baseline of "Demystifying On-Policy Distillation" (arXiv 2607.13399), measured on MATH-500 as it trains.
# The paper states neither the rate nor the number of steps: the rate is that of verl's example.
extends: math500

method: grpo
student: Qwen/Qwen3-1.7B-Base
data: hf:nvidia/Nemotron-Cascade-RL-Math:train

steps: 500
batch_size: 128
samples_per_prompt: 8

prompts:
  overlong: drop
  template_options: {enable_thinking: false}

optimizer:
  lr: 1e-6

eval:
  prompts: 500
  every: 50
