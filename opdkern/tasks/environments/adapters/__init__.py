"""Environments that wrap other packages, which each imports only when it is built."""
