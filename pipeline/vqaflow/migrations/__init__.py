"""Readers of the results directories that earlier releases wrote."""
