# A small model learns a built-in game from its rewards, in a few minutes on a CPU.
method: align
student: HuggingFaceTB/SmolLM2-135M-Instruct

environment:
  name: trail
  options: {verbs: 2, min_length: 2, max_length: 4, mistakes: 1} # with three verbs, wins are too rare to learn from
  workers: 1

# The scripted player acts at random, so this teaches the reply's format and nothing about the game.
imitation:
  updates: 10
  turns: 32

steps: 6
batch_size: 12
samples_per_prompt: 8
micro_batch_tokens: 16384 # the game's turns repeat, and what they share is read once

sampling:
  max_tokens: 24
  batch_size: 1024

matching:
  encoder: sentence-transformers/all-MiniLM-L6-v2
  teacher_tokens: 24

optimizer:
  lr: 1e-5 # at 3e-5 and no warm-up, exploration collapses in one update
  warmup_steps: 2

eval:
  every: 2
