"""A store of results that are addressed by their identity. This package is independent of VQA."""
