# AlignOPSD on Search-QA with the paper's settings, for a large GPU. Bring the questions, and either a Search-R1
# retrieval server or a corpus for the built-in retriever:
#
#   opdkern train align-search --environment.options '{train: {nq: nq.jsonl}, eval: {nq: test.jsonl}, corpus: wiki.jsonl}'
method: align
student: Qwen/Qwen2.5-3B-Instruct

environment:
  name: search-qa
  options:
    train: {nq: nq-train.jsonl, hotpotqa: hotpotqa-train.jsonl}
    eval: {nq: nq-test.jsonl, hotpotqa: hotpotqa-test.jsonl}
    url: http://127.0.0.1:8000/retrieve

steps: 150
batch_size: 128
samples_per_prompt: 8
micro_batch_tokens: 2560

prompts:
  max_tokens: 4096

sampling:
  max_tokens: 512

agent:
  turns_per_update: 256
  logged_tasks: 2
  overlong: cut

advantage:
  invalid_penalty: 0.01

policy:
  kl_coef: 0.001
  entropy_coef: 0.001

optimizer:
  lr: 1e-6
  betas: [0.9, 0.999]
  weight_decay: 0.01
  warmup_steps: 15

eval:
  prompts: 512
  every: 10
