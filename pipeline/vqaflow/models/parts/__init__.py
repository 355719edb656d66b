"""Optimised linear and recurrent layers that models and objectives share."""
