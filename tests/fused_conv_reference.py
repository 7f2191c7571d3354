"""The fused convolution in float64, and its comparison with a backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from resnets.ops import reference
from resnets.ops.fused_conv import Operands, Weights, fused_conv
from resnets.ops.moments import compute_partial_moments, merge_parts


def draw_arguments(shape, has_norm, has_skip, mean=0.5, seed=0):
    generator = np.random.default_rng(seed)

    def draw(*dimensions):
        return generator.standard_normal(dimensions, np.float32)

    channels = shape.in_channels
    arguments = {
        "x": draw(shape.batch, shape.height, shape.width, channels) + mean,
        "kernel": draw(shape.size, shape.size, channels, shape.out_channels),
    }
    arguments["kernel"] /= shape.size * channels**0.5
    if has_norm:
        arguments |= {"scale": 1 + 0.3 * draw(channels), "bias": 0.3 * draw(channels)}
    if has_skip:
        arguments["skip"] = draw(*shape.output_shape) + mean
    return arguments


@jax.custom_vjp
def differentiate_moments(partial_moments, count):
    """Each group's mean and variance, with the cotangent that a following BN would return."""
    return merge_parts(partial_moments)


def _forward(partial_moments, count):
    return merge_parts(partial_moments), (partial_moments, count)


def _backward(saved, cotangents):
    (partial_moments, count), (dmean, dvariance) = saved, cotangents
    mean = merge_parts(partial_moments)[0]
    pair = jnp.stack([dmean - 2 * mean * dvariance, 2 * dvariance], 1) / count
    return jnp.broadcast_to(pair[:, None], partial_moments.shape) / partial_moments.shape[1], None


differentiate_moments.defvjp(_forward, _backward)


def apply_fused(backend, shape, arguments):
    x, x_moments = arguments["x"], None
    if "scale" in arguments:
        parts = backend.count_parts(shape.batch, shape.groups)
        x_moments = compute_partial_moments(x, shape.groups, parts)
    weights = Weights(*map(arguments.get, Weights._fields))
    stack = jax.tree.map(lambda a: jax.lax.stop_gradient(jnp.stack([-a, a])), weights), jnp.int32(1)
    operands = Operands(x, x_moments, weights, arguments.get("skip"), stack)
    y, y_moments, _, x_copy = fused_conv(backend, shape, operands)
    mean, variance = differentiate_moments(y_moments, y[..., 0].size / shape.groups)
    return {"y": y.astype(jnp.float32), "mean": mean, "variance": variance, "x_copy": x_copy}


def apply_reference(shape, arguments):
    x = z = arguments["x"]
    if "scale" in arguments:
        z = jax.nn.relu(
            reference.batch_norm(x, arguments["scale"], arguments["bias"], shape.groups)[0]
        )
    y = reference.matmul_conv(z, arguments["kernel"], shape.stride, shape.padding)
    y += arguments.get("skip", 0)
    grouped = y.reshape(shape.groups, -1, shape.out_channels)
    return {"y": y, "mean": grouped.mean(1), "variance": grouped.var(1), "x_copy": x}


def measure_errors(backend, shape, arguments):
    """Returns the relative error of each output and of each gradient, in the 2-norm."""
    generator = np.random.default_rng(1)
    outputs = jax.eval_shape(functools.partial(apply_reference, shape), arguments)
    cotangents = {k: generator.standard_normal(v.shape, np.float32) for k, v in outputs.items()}
    # So that the moments' share of each gradient is as large as the output's.
    for name in "mean", "variance":
        cotangents[name] *= outputs["y"].size / outputs[name].size / 2

    def evaluate(function, dtype):
        def run(arguments, cotangents):
            outputs, pullback = jax.vjp(function, arguments)
            return outputs | {f"d{name}": g for name, g in pullback(cotangents)[0].items()}

        inputs = jax.tree.map(lambda a: a.astype(dtype), (arguments, cotangents))
        return jax.device_get(jax.jit(run)(*inputs))

    actual = evaluate(functools.partial(apply_fused, backend, shape), np.float32)
    with jax.enable_x64():
        expected = evaluate(functools.partial(apply_reference, shape), np.float64)
    norm = np.linalg.norm
    return {k: float(norm(actual[k] - expected[k]) / norm(expected[k])) for k in expected}
