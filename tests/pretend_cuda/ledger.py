"""Counts the mock device's kernel launches, and detects synchronisations between the host and the device."""

from collections import Counter

launch_counts = Counter()
_is_sync_forbidden = False


def set_sync_debug_mode(mode):
    global _is_sync_forbidden
    _is_sync_forbidden = mode in ("error", 2)


def check_sync_allowed(operation_name):
    if _is_sync_forbidden:
        raise RuntimeError(f"called a synchronizing CUDA operation: {operation_name}")  # the message of real CUDA
