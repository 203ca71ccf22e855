"""AlignOPSD: GRPO for multi-turn agents, with turn weights from a teacher that is the policy shown skill notes."""
