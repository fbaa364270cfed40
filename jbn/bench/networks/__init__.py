"""Whole networks: checked against plain Flax, and timed by the wall clock."""
