# A base model learns to answer questions from its instruction-tuned sibling, in a few minutes on a CPU.
student: HuggingFaceTB/SmolLM2-135M
teacher: HuggingFaceTB/SmolLM2-135M-Instruct
data: prompts/demo-train.txt

steps: 20
batch_size: 8

sampling:
  max_tokens: 36
  temperature: 0.7

loss:
  kind: reverse_kl

optimizer:
  lr: 1e-4
  warmup_steps: 2
  schedule: linear

eval:
  data: prompts/demo-held-out.txt
