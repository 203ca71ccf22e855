# HMMT February 2025, by avg@32.
extends: math500

eval:
  data: hf:MathArena/hmmt_feb_2025:train
  samples: 32
