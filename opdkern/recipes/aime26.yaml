# AIME 2026, by avg@32.
extends: math500

eval:
  data: hf:MathArena/aime_2026:train
  samples: 32
