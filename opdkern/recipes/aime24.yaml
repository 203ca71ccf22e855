# AIME 2024, by avg@32.
extends: math500

eval:
  data: hf:HuggingFaceH4/aime_2024:train
  samples: 32
