"""A grouped convolution as a few dense ones, for a backend whose kernels are all dense.

Each dense convolution covers some neighbouring groups with a block-diagonal kernel. On a CPU,
multiplying those zeros takes far less time than XLA's products of small matrices.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from resnets.ops.fused_conv import Backend, ConvShape, Operands, Weights, fused_conv
from resnets.ops.reference import count_groups

_MAX_CHUNKS = 16  # This bounds the compile time.


def grouped_conv(
    backend: Backend, x: Array, kernel: Array, stride: int, padding: int
) -> Array | None:
    """Returns None if `backend` supports no division of the groups into equal chunks."""
    groups, (size, _, _, features) = count_groups(x, kernel), kernel.shape
    batch, height, width, channels = x.shape
    for count in (n for n in range(_MAX_CHUNKS, 0, -1) if groups % n == 0):
        inputs, outputs = channels // count, features // count
        shape = ConvShape(batch, height, width, inputs, outputs, size, stride, padding, groups=1)
        if backend.supports(shape):
            break
    else:
        return None
    merged = groups // count
    is_same_group = np.kron(
        np.eye(merged, dtype=bool), np.ones((inputs // merged, outputs // merged), bool)
    )

    def convolve(x: Array, kernel: Array) -> Array:
        dense = jnp.where(is_same_group, jnp.tile(kernel, (1, 1, merged, 1)), 0)
        return fused_conv(backend, shape, Operands(x, None, Weights(dense))).y

    chunks = map(convolve, jnp.split(x, count, -1), jnp.split(kernel, count, -1))
    return jnp.concatenate(list(chunks), -1)
