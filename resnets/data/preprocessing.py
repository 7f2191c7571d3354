"""Input normalisation, which is fitted on training images only and stored with a run."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from resnets.data import npz

_GCN_NORM = 55.0
_ZCA_REGULARIZER = 0.1
_ZCA_BLOCK_SIZE = 5000


class Normalizer(NamedTuple):
    """Maps 0-255 pixels x to (x − mean) / std, or to (GCN(x) − mean) · whitening if that is set."""

    mean: Any
    std: Any = None
    whitening: Any = None

    def __call__(self, images: Array | np.ndarray) -> Array:
        x = jnp.asarray(images).astype(jnp.float32)
        if self.whitening is None:
            return (x - self.mean) / self.std
        centered = _contrast_normalize(x.reshape(len(x), -1), jnp) - self.mean
        return jnp.matmul(centered, self.whitening, precision="highest").reshape(x.shape)

    def to_npz(self) -> bytes:
        return npz.dumps({name: a for name, a in self._asdict().items() if a is not None})

    @classmethod
    def from_npz(cls, content: bytes) -> Normalizer:
        if (arrays := npz.loads(content)).keys() not in ({"mean", "std"}, {"mean", "whitening"}):
            raise ValueError(f"it contains the arrays {list(arrays)}")
        return cls(**arrays)


# fb.resnet.torch's constants, which torchvision and timm also use.
IMAGENET_STATISTICS = Normalizer(
    255 * np.array([0.485, 0.456, 0.406], np.float32),
    255 * np.array([0.229, 0.224, 0.225], np.float32),
)


def _contrast_normalize(rows: Any, xp: Any) -> Any:
    """Gives each row zero mean and a fixed L2 norm, as Pylearn2's GCN does."""
    rows = rows - rows.mean(1, keepdims=True)
    squared = xp.square(rows).sum(1, keepdims=True) / _GCN_NORM**2
    return rows / xp.sqrt(xp.where(squared < 1e-16, 1, squared))


def fit_normalizer(method: str, images: np.ndarray) -> Normalizer:
    if method == "gcn_zca":
        return _fit_zca(images)
    pixel_mean = images.mean(0)
    pixel_square = np.einsum("n...,n...->...", images, images, dtype=np.uint64) / len(images)
    if method == "pixel_mean":
        # He et al. only subtract the mean. One scale for all pixels has no effect before a BN,
        # and keeps networks without BN trainable.
        mean, variance = pixel_mean, (pixel_square - pixel_mean**2).mean()
    else:
        mean = pixel_mean.mean((0, 1))
        variance = pixel_square.mean((0, 1)) - mean**2
    std = np.where(variance > 0, np.sqrt(variance), 1)
    return Normalizer(mean.astype(np.float32), std.astype(np.float32))


def _fit_zca(images: np.ndarray) -> Normalizer:
    """Fits Pylearn2's ZCA: U·Λ^(−1/2)·Uᵀ, where U·Λ·Uᵀ is the covariance plus 0.1·I."""
    size = images[0].size
    mean, second_moment = np.zeros(size), np.zeros((size, size))
    for start in range(0, len(images), _ZCA_BLOCK_SIZE):
        block = images[start : start + _ZCA_BLOCK_SIZE].reshape(-1, size)
        rows = _contrast_normalize(block.astype(np.float64), np)
        mean += rows.sum(0) / len(images)
        second_moment += rows.T @ rows / len(images)
    values, vectors = np.linalg.eigh(second_moment - np.outer(mean, mean))
    whitening = (vectors / np.sqrt(values + _ZCA_REGULARIZER)) @ vectors.T
    return Normalizer(mean.astype(np.float32), whitening=whitening.astype(np.float32))
