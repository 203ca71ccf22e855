"""Drop-ins for other trainers. Each module imports its own host, and this package imports none."""
