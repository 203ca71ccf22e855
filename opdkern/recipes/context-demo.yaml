# Context distillation, in about two minutes on a CPU. The teacher is the student itself, shown a system prompt and
# three brief answers. The student learns to answer briefly without them.
# A language model wrote the prompts and the context.
method: coach
student: HuggingFaceTB/SmolLM2-135M-Instruct
data: prompts/questions-train.jsonl

steps: 20
batch_size: 8

feedback:
  kind: context
  context: prompts/brief-context.json

sampling:
  max_tokens: 48
  temperature: 0.7

optimizer:
  lr: 1e-4
  warmup_steps: 2
  schedule: linear

eval:
  data: prompts/questions-held-out.jsonl
