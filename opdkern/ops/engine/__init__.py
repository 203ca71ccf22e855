"""The engine under every loss: chunking, masking, the two schedules and autograd. See docs/architecture.md."""
