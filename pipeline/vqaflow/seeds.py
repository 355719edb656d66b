"""Independent random streams, each derived from names that state its purpose."""

import hashlib

import numpy as np

# The test questions whose attention is stored. `sample_rows` selects the same ones for every run on a split.
EXPLAINED_QUESTION_COUNT = 48


def derive_seed(*names: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(names).encode()).digest()[:7])


def create_rng(*names: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*names))


def sample_rows(rows: np.ndarray, max_count: int | None) -> np.ndarray:
    """Return a sorted sample of at most `max_count` of `rows`. The sampled indices depend only on `len(rows)`."""
    return np.sort(create_rng("sample").permutation(rows)[:max_count])


def permute_images(image_indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `image_indices` with the images of `rows` permuted in one random cycle, so that none maps to itself."""
    cycle = create_rng("shuffled images").permutation(np.unique(image_indices[rows]))
    replacements = np.arange(image_indices.max() + 1)
    replacements[cycle] = np.roll(cycle, 1)
    return replacements[image_indices]
