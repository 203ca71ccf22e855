# A small model learns a built-in game from its rewards, in a few minutes on a CPU.
method: align
student: HuggingFaceTB/SmolLM2-135M-Instruct

environment:
  name: trail
  workers: 1

# The scripted player acts at random, so this teaches the reply's format and nothing about the game.
imitation:
  updates: 10
  turns: 24

steps: 10
batch_size: 8
samples_per_prompt: 8
micro_batch_tokens: 16384 # the game's turns repeat, and what they share is read once

sampling:
  max_tokens: 24
  batch_size: 512

matching:
  encoder: sentence-transformers/all-MiniLM-L6-v2

optimizer:
  lr: 3e-5

eval:
  every: 2
