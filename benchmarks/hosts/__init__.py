"""A training step of each host, with its own loss and with our drop-in."""
