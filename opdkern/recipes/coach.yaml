# LLM-as-a-Coach with the paper's settings: Qwen3-8B is its own coach and teacher. Bring prompts with rubrics:
#
#   opdkern train coach --data prompts.jsonl
#   opdkern train coach --data prompts.jsonl --coach.url openai --coach.model gpt-4o
#
# The paper used 32 GPUs. In one process, 8B parameters need about 165 GB before activations; for one 80 GB GPU,
# pass --student Qwen/Qwen3-1.7B.
method: coach
student: Qwen/Qwen3-8B

steps: 90 # three passes over 7,500 prompts
batch_size: 256
samples_per_prompt: 8
micro_batch_tokens: 12288

prompts:
  max_tokens: 8192
  overlong: drop
  template_options: {enable_thinking: false}

sampling:
  max_tokens: 4096

coach:
  max_tokens: 4096

loss:
  top_k: 256 # null is the exact reverse KL, which costs no more

optimizer:
  lr: 1e-6
  betas: [0.9, 0.999]
  weight_decay: 0.01

eval:
  prompts: 250
  every: 10
