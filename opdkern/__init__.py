"""Fused losses for on-policy distillation."""
