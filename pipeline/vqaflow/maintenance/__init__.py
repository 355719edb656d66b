"""Maintenance of a results directory: which studies use it, and which results can be reused or pruned."""
