# On-policy distillation for real use, sized for one 80 GB GPU. Bring your prompts:
#
#   opdkern train opd --data prompts.jsonl
student: Qwen/Qwen3-1.7B-Base
teacher: Qwen/Qwen3-4B-Instruct-2507

steps: 200
batch_size: 128
micro_batch_tokens: 4096

prompts:
  max_tokens: 1024
  overlong: drop
  template: teacher # the base model ships a template that it was never trained on

sampling:
  max_tokens: 2048
  temperature: 1.0
  batch_size: 64

# The exact divergence has no sampling noise per token. For the sampled-token form, pass
# --loss.kind sampled --loss.regulation log_scale (or clip).
loss:
  kind: reverse_kl

optimizer:
  lr: 3e-6
  warmup_steps: 10

eval:
  prompts: 64
  every: 25
