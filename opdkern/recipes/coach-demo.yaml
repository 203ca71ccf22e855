# A small local coach reviews a smaller student, in a few minutes on a CPU. Read advice.jsonl in the run folder.
# It shows the parts at work: models of this size neither give nor follow advice well enough for a gain.
# A language model wrote the prompts, rubrics and examples.
method: coach
student: HuggingFaceTB/SmolLM2-135M-Instruct
data: prompts/questions-train.jsonl

steps: 10
batch_size: 8

sampling:
  max_tokens: 40
  temperature: 0.7

coach:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  examples: prompts/coach-examples.jsonl
  max_tokens: 72
  temperature: 0.3

optimizer:
  lr: 5e-5
  warmup_steps: 2
  schedule: linear

eval:
  data: prompts/questions-held-out.jsonl
  prompts: 8
