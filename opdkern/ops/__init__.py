"""The public losses, their engine and their references."""
