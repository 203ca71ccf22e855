# AMC 2023, by avg@32.
extends: math500

eval:
  data: hf:math-ai/amc23:test
  samples: 32
