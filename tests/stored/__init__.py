"""Stored outputs: what each built-in unit computes on tiny data. `make lock` compares against them."""
