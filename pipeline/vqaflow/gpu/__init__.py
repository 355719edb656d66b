"""Selecting a device, and diagnosing why torch cannot use a GPU."""
