"""The built-in VQA models, one per module, and the tensor types and layers that they share."""
