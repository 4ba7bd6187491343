"""A job's way through a worker, whatever its kind: claimed, leased, run and stored."""
