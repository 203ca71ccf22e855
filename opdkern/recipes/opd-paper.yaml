# On-policy distillation as in "Demystifying On-Policy Distillation" (arXiv 2607.13399). Its two regulations:
#
#   opdkern train opd-paper --loss.regulation clip
#   opdkern train opd-paper --loss.regulation log_scale
#
# The teachers of its main table are its authors' own GRPO runs. This is one of the public ones that it also tries.
# The grader gives no reward here. It is for accuracy and informativeness.
extends: grpo-paper

method: opd
teacher: Qwen/Qwen3-4B
samples_per_prompt: 1

loss:
  kind: sampled
