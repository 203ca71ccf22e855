# Minerva Math, by pass@1.
extends: math500

eval:
  data: hf:math-ai/minervamath:test
