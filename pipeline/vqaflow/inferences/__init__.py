"""The built-in inference rules, which convert a trained model's outputs into answers."""
