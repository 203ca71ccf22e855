# AlignOPSD on ALFWorld with the paper's settings, for a large GPU. First: pip install alfworld && alfworld-download
method: align
student: Qwen/Qwen2.5-3B-Instruct

environment:
  name: alfworld
  options:
    data: ~/.cache/alfworld/json_2.1.1

steps: 150
batch_size: 16
samples_per_prompt: 8
micro_batch_tokens: 2560

prompts:
  max_tokens: 2048

sampling:
  max_tokens: 512

agent:
  turns_per_update: 256
  logged_tasks: 2

policy:
  kl_coef: 0.01
  entropy_coef: 0.001

optimizer:
  lr: 1e-6
  betas: [0.9, 0.999]
  weight_decay: 0.01

eval:
  prompts: 128
  every: 10
