# The GRPO baseline of align-demo: every turn of an episode gets the same advantage.
extends: align-demo

credit:
  allocation: uniform

matching:
  encoder: null
  teacher_tokens: null
