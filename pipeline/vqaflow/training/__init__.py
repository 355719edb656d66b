"""The training stages, and loading a trained model for prediction."""
