"""The operations of `reference` with hand-derived gradients: faster, but reverse mode only."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from resnets.ops import reference
from resnets.ops.fused_conv import CONV_OUTPUT, MOMENTS
from resnets.ops.moments import merge_parts


def conv(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    return checkpoint_name(_conv(x, kernel, stride, padding), CONV_OUTPUT)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _conv(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    return reference.conv(x, kernel, stride, padding)


def _conv_forward(
    x: Array, kernel: Array, stride: int, padding: int
) -> tuple[Array, tuple[Array, Array]]:
    return reference.conv(x, kernel, stride, padding), (x, kernel)


def _conv_backward(
    stride: int, padding: int, saved: tuple[Array, Array], dy: Array
) -> tuple[Array, Array]:
    def by_autodiff(x: Array, kernel: Array, dy: Array) -> tuple[Array, Array]:
        return jax.vjp(lambda x, k: reference.xla_conv(x, k, stride, padding), x, kernel)[1](dy)

    def on_cpu(x: Array, kernel: Array, dy: Array) -> tuple[Array, Array]:
        if len(kernel) == 1 or reference.count_groups(x, kernel) > 1:
            return jax.vjp(lambda x, k: reference.matmul_conv(x, k, stride, padding), x, kernel)[1](
                dy
            )
        # Both in the one layout that is fast. Barriers stop XLA folding the transposes away.
        dx = _compute_input_gradient(x.shape, kernel, dy, stride, padding)
        return dx, _compute_kernel_gradient(x, len(kernel), dy, stride, padding)

    return lax.platform_dependent(*saved, dy, cpu=on_cpu, default=by_autodiff)


def _compute_input_gradient(
    shape: tuple[int, ...], kernel: Array, dy: Array, stride: int, padding: int
) -> Array:
    """One dense convolution gives, as channels, the stride² pixels under each pixel of `dy`.

    That is the sub-pixel form of Shi et al. 2016, which multiplies no inserted zeros.
    """
    batch, height, width, channels = shape
    before = -padding % stride
    taps = math.ceil((before + len(kernel)) / stride)
    spread = (before, taps * stride - before - len(kernel))
    phases = jnp.pad(kernel, (spread, spread, (0, 0), (0, 0)))
    phases = phases.reshape(taps, stride, taps, stride, channels, -1)[::-1, :, ::-1]
    phases = phases.transpose(0, 2, 5, 1, 3, 4).reshape(taps, taps, dy.shape[3], -1)
    rows, columns = math.ceil(height / stride), math.ceil(width / stride)
    reach = (before + padding) // stride
    edges = [(taps - 1 - reach, reach + rows - dy.shape[1])]
    edges += [(taps - 1 - reach, reach + columns - dy.shape[2])]
    dx = reference.xla_conv(dy, lax.optimization_barrier(phases), 1, edges)
    dx = dx.reshape(batch, rows, columns, stride, -1).swapaxes(2, 3)
    return dx.reshape(batch, rows * stride, columns * stride, channels)[:, :height, :width]


def _compute_kernel_gradient(x: Array, size: int, dy: Array, stride: int, padding: int) -> Array:
    # Rows and columns at the far edge that no window of the forward pass reached.
    unreached = [(side + 2 * padding - size) % stride for side in x.shape[1:3]]
    # The batch is summed over, so it takes the role of the channels.
    inputs, filters = lax.optimization_barrier((x.swapaxes(0, 3), dy.transpose(1, 2, 0, 3)))
    edges = [(padding, padding - extra) for extra in unreached]
    dkernel = reference.xla_conv(inputs, filters, 1, edges, kernel_dilation=stride)
    return lax.optimization_barrier(dkernel).transpose(1, 2, 0, 3)


_conv.defvjp(_conv_forward, _conv_backward)


def max_pool(x: Array, size: int, stride: int, padding: list[tuple[int, int]]) -> Array:
    """Max pooling by comparisons, whose gradient is faster on a CPU. The first maximum wins."""
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)], constant_values=-jnp.inf)
    for axis in 2, 1:
        length = x.shape[axis] - size + 1
        x, *windows = (lax.slice_in_dim(x, n, n + length, stride, axis) for n in range(size))
        for window in windows:
            x = jnp.where((x >= window) | jnp.isnan(x), x, window)
    return x


def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    groups: int,
    relu: bool,
    partial_moments: Array | None = None,
) -> tuple[Array, Array, Array]:
    """`reference.batch_norm`, then ReLU if asked. The returned moments carry no gradient."""
    if partial_moments is None:
        moments = reference.moments(lax.stop_gradient(reference.split_groups(x, groups)))
    else:
        moments = jax.tree.map(lambda m: m[:, None, None, None], merge_parts(partial_moments))
    mean, variance = checkpoint_name(moments, MOMENTS)
    return _normalize(x, mean, variance, scale, bias, relu), mean, variance


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _normalize(
    x: Array, mean: Array, variance: Array, scale: Array, bias: Array, relu: bool
) -> Array:
    y = reference.normalize(reference.split_groups(x, len(mean)), mean, variance, scale, bias)
    return (jax.nn.relu(y) if relu else y).reshape(x.shape)


def _normalize_forward(
    x: Array, mean: Array, variance: Array, scale: Array, bias: Array, relu: bool
) -> tuple[Array, tuple[Array, ...]]:
    return _normalize(x, mean, variance, scale, bias, relu), (x, mean, variance, scale, bias)


def _normalize_backward(
    relu: bool, saved: tuple[Array, ...], dy: Array
) -> tuple[Array, None, None, Array, Array]:
    """Ioffe and Szegedy 2015, §3, with the moments' share folded into the input's gradient:

    dx = γ/σ · (dy − mean(dy) − x̂ · mean(dy · x̂))
    """
    x, mean, variance, scale, bias = saved
    grouped, dy = reference.split_groups(x, len(mean)), reference.split_groups(dy, len(mean))
    if relu:
        dy = jnp.where(reference.normalize(grouped, mean, variance, scale, bias) > 0, dy, 0)
    inverse_std = lax.rsqrt(variance + reference.EPSILON)
    mean_dy = reference.group_mean(dy)
    # μ comes out of the sum, for which XLA would store the whole of x − μ.
    mean_dy_xhat = (reference.group_mean(dy * grouped) - mean * mean_dy) * inverse_std
    dx = (dy - mean_dy - (grouped - mean) * (inverse_std * mean_dy_xhat)) * (scale * inverse_std)
    count = x.size // mean.size
    dscale, dbias = (count * m.sum(0).ravel() for m in (mean_dy_xhat, mean_dy))
    return dx.reshape(x.shape).astype(x.dtype), None, None, dscale, dbias


_normalize.defvjp(_normalize_forward, _normalize_backward)
