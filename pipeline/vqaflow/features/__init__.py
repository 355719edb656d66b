"""Image features: the feature store, and the stages that extract features or import them."""
