"""The order of the training examples of an in-memory data set."""

import numpy as np


def get_example_indices(seed: int, size: int, start: int, stop: int) -> np.ndarray:
    """Returns positions `start` to `stop` of the endless stream of per-epoch permutations."""
    first, last = start // size, (stop - 1) // size
    # NumPy freezes RandomState's output across releases, which it does not for Generator.
    epochs = [np.random.RandomState([seed, e]).permutation(size) for e in range(first, last + 1)]
    return np.concatenate(epochs)[start - first * size : stop - first * size].astype(np.int32)
