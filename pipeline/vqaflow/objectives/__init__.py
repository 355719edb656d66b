"""The built-in losses and debiasing methods, one per module."""
