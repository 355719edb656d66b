"""Prediction, scoring and the measures that are computed from the scores."""
