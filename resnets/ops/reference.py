"""Convolution, dropout and batch normalisation that every JAX transformation can pass through."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from resnets.ops.moments import EPSILON

MASK = "dropout_mask"  # A name by which a rematerialisation policy can keep it.
GROUP_AXES = (1, 2, 3)  # Of an array that `split_groups` made.


def count_groups(x: Array, kernel: Array) -> int:
    """Returns the number of channel groups in the convolution of NHWC `x` by an HWIO `kernel`."""
    return x.shape[3] // kernel.shape[2]


def xla_conv(
    x: Array,
    kernel: Array,
    stride: int,
    padding: int | list[tuple[int, int]],
    kernel_dilation: int = 1,
) -> Array:
    """NHWC by HWIO: the only layout that XLA's CPU backend runs fast inside a loop."""
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(padding, padding)] * 2 if isinstance(padding, int) else padding,
        (1, 1),
        (kernel_dilation,) * 2,
        ("NHWC", "HWIO", "NHWC"),
        count_groups(x, kernel),
    )


def subsample(x: Array, stride: int) -> Array:
    return lax.slice(x, (0, 0, 0, 0), x.shape, (1, stride, stride, 1))


def _multiply_groups(rows: Array, matrix: Array) -> Array:
    """Multiplies each group of the channels of `rows` by its columns of `matrix`."""
    if rows.shape[1] == len(matrix):
        return rows @ matrix
    if matrix.shape == (1, rows.shape[1]):
        return rows * matrix
    groups = rows.shape[1] // len(matrix)
    grouped = rows.reshape(len(rows), groups, -1), matrix.reshape(len(matrix), groups, -1)
    return jnp.einsum("ngi,igo->ngo", *grouped)


def matmul_conv(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """The same convolution as one matrix product for each kernel position."""
    size = kernel.shape[0]
    x = jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    batch, height, width, channels = x.shape

    def product(row: int, column: int) -> Array:
        end = (batch, height - size + row + 1, width - size + column + 1, channels)
        window = lax.slice(x, (0, row, column, 0), end, (1, stride, stride, 1))
        flat = _multiply_groups(window.reshape(-1, channels), kernel[row, column])
        return flat.reshape(*window.shape[:-1], -1)

    return functools.reduce(jnp.add, (product(i, j) for i in range(size) for j in range(size)))


def _convolve_by_platform(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    return lax.platform_dependent(
        x,
        kernel,
        cpu=functools.partial(matmul_conv, stride=stride, padding=padding),
        default=functools.partial(xla_conv, stride=stride, padding=padding),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def conv(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    # The CPU backend has no fast convolution in float64.
    if kernel.shape[0] == 1 or x.dtype == jnp.float64 or count_groups(x, kernel) > 1:
        return _convolve_by_platform(x, kernel, stride, padding)
    return xla_conv(x, kernel, stride, padding)


@conv.defjvp
def _conv_jvp(
    stride: int, padding: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # JAX transposes a convolution into other layouts, which a CPU runs some 60 times slower
    # inside `scan`. The transpose of a matrix product has no such cliff. The checkpoint stores
    # the input once, not once for each kernel position.
    (x, kernel), (dx, dkernel) = primals, tangents
    linear = jax.checkpoint(_convolve_by_platform, static_argnums=(2, 3), prevent_cse=False)
    tangent = linear(dx, kernel, stride, padding) + linear(x, dkernel, stride, padding)
    return conv(x, kernel, stride, padding), tangent


def apply_dropout_mask(key: Array, x: Array, rate: float) -> Array:
    """Zeroes each value with probability `rate`, rounded to 16 bits.

    Random bits cost a CPU as much as a convolution, so each 32 serve two values, or four if 8
    bits give the rate exactly.
    """
    bits = 8 if (rate * 2**8).is_integer() else 16
    size = math.prod(x.shape[1:])
    words = jax.random.bits(key, (len(x), math.ceil(size * bits / 32)), jnp.uint32)
    draws = lax.bitcast_convert_type(words, f"uint{bits}").reshape(len(x), -1)[:, :size]
    threshold = min(round(rate * 2**bits), 2**bits - 1)
    return jnp.where(checkpoint_name(draws.reshape(x.shape) >= threshold, MASK), x, 0)


def at_least_float32(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def split_groups(x: Array, groups: int) -> Array:
    if len(x) % groups:
        raise ValueError(f"A batch of {len(x)} does not divide into {groups} BN groups.")
    return at_least_float32(x).reshape(groups, -1, *x.shape[1:])


def group_mean(grouped: Array) -> Array:
    return grouped.sum(GROUP_AXES, keepdims=True) / math.prod(grouped.shape[1:-1])


def moments(grouped: Array) -> tuple[Array, Array]:
    """Returns each group's mean and biased variance."""
    mean = group_mean(grouped)
    return mean, group_mean(jnp.square(grouped - mean))


def normalize(x: Array, mean: Array, variance: Array, scale: Array, bias: Array) -> Array:
    """Ioffe and Szegedy 2015, Algorithm 1."""
    return (x - mean) * (scale * lax.rsqrt(variance + EPSILON)) + bias


def batch_norm(x: Array, scale: Array, bias: Array, groups: int) -> tuple[Array, Array, Array]:
    """Normalises each group by its own moments, and returns those too."""
    grouped = split_groups(x, groups)
    mean, variance = moments(grouped)
    return normalize(grouped, mean, variance, scale, bias).reshape(x.shape), mean, variance


def get_run_once_options() -> dict[str, Any] | None:
    """Optimising a program that runs once would take a CPU longer than running it as it is."""
    return {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
