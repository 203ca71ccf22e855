# MATH-500, by pass@1. The other maths benchmarks extend this recipe.
#
#   opdkern eval math500 --models runs/opd-paper/model --prompts.template_options "{enable_thinking: false}"
grader:
  kind: math

prompts:
  max_tokens: 4096
  suffix: Reason step by step, and give the final answer in \boxed{}.

sampling:
  max_tokens: 16384
  temperature: 1.0

eval:
  data: hf:HuggingFaceH4/MATH-500:test
