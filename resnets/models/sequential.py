"""Runs a sequence of layer specs inside a Linen module, fusing those that a backend covers."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax

from resnets.models import spec
from resnets.models.activations import ReLU
from resnets.models.context import Context, Features
from resnets.models.fusion import FusedConv, Steps, fuse_layers
from resnets.models.layers import BatchNorm, Conv, Dropout, get_initializers
from resnets.models.norms import apply_norm
from resnets.models.signatures import check_output
from resnets.models.spec import Layers
from resnets.ops import custom_gradients, reference
from resnets.ops.fused_conv import Operands, Weights, fused_conv


def _apply_max_pool(x: Array, layer: spec.MaxPool, context: Context) -> Array:
    sides = spec.compute_output_shape(layer, (x.shape[1], x.shape[2], x.shape[3]))[:2]
    overhang = [
        (layer.padding, (pooled - 1) * layer.stride + layer.size - side - layer.padding)
        for pooled, side in zip(sides, x.shape[1:3], strict=True)
    ]
    if context.backend:
        return custom_gradients.max_pool(x, layer.size, layer.stride, overhang)
    return nn.max_pool(x, (layer.size,) * 2, (layer.stride,) * 2, overhang)


def _apply_zero_pad(x: Array, layer: spec.ZeroPad) -> Array:
    x = reference.subsample(x, layer.stride)
    extra = layer.features - x.shape[-1]
    before = extra // 2 if layer.centered else 0
    # `extra` may be negative in a plain network, which discards the result.
    return lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * 3 + [(before, extra - before, 0)])


class Stack(NamedTuple):
    """A stage's stacked parameters, and the index in them of the unit that is running.

    `statistics` collects the batch moments of that unit's fused BNs, by name and value count, so
    that one operation after the loop can update all units' running statistics.
    """

    params: Any
    unit_index: Array
    statistics: dict[tuple[str, int], Array]


def _make_conv(layer: spec.Conv, context: Context) -> Conv:
    bias = layer.initial_bias if context.network.conventions.conv_bias else None
    return Conv(layer, context, bias, name=layer.name)


def uses_bn_and_relu(network: spec.NetworkSpec) -> bool:
    return network.norm is None and type(network.activation) is ReLU


def plan_steps(layers: Layers, x: Array, context: Context) -> Steps:
    """Returns `layers` with the convolutions that `context.backend` covers for `x` fused."""
    if context.backend is None or x.ndim != 4:
        return layers
    shape, is_relu = (x.shape[1], x.shape[2], x.shape[3]), uses_bn_and_relu(context.network)
    return fuse_layers(layers, shape, len(x), context.bn_groups, context.backend, is_relu)


def apply_fused_conv(
    step: FusedConv,
    features: Features,
    context: Context,
    stack: Stack | None = None,
    skip: Array | None = None,
) -> tuple[Features, Array]:
    """Returns the output, and the copy of the input that its other readers should take."""
    x, x_moments, channels = features.x, None, features.x.shape[-1]
    kernel, bias = _make_conv(step.conv, context).declare_parameters(channels)
    weights = Weights(kernel)
    if step.norm:
        norm = BatchNorm(context, channels, name=step.norm.name)
        weights = Weights(kernel, norm.scale, norm.bias)
        x_moments = norm.get_partial_moments(features)
    stacked = None
    if extra := step.shape.in_channels - channels:
        x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, extra)))
        weights = Weights(jnp.pad(kernel, ((0, 0), (0, 0), (0, extra), (0, 0))))
    elif stack:
        affine = stack.params[step.norm.name] if step.norm else {}
        stacked = Weights(stack.params[step.conv.name]["kernel"], **affine), stack.unit_index

    operands = Operands(x, x_moments, weights, skip, stacked)
    y, y_moments, statistics, x = fused_conv(context.backend, step.shape, operands)
    if step.norm and stack and norm.updates_statistics:
        stack.statistics[step.norm.name, x.size // channels // context.bn_groups] = statistics
    elif step.norm:
        norm.update_running_statistics(x, *jnp.unstack(statistics, axis=1))
    output = Features(y, y_moments) if bias is None else Features(y + bias)
    return output, features.x if extra else x


def apply_steps(
    steps: Steps, features: Features, context: Context, stack: Stack | None = None
) -> tuple[Features, Array]:
    """Returns the output, and the copy of the input that a skip path should take.

    Call it from a compact method, whose module then owns the layers' variables.
    """
    network, input_copy = context.network, features.x
    can_fuse_relu = (
        context.execution.fast and context.batch_statistics and uses_bn_and_relu(network)
    )
    has_fused_relu = False
    for index, (step, following) in enumerate(zip(steps, (*steps[1:], None), strict=False)):
        if isinstance(step, FusedConv):
            features, copy = apply_fused_conv(step, features, context, stack)
            input_copy = input_copy if index else copy
            continue
        x = features.x
        match step:
            case spec.Conv():
                x = _make_conv(step, context)(x)
            case spec.Norm(name) if network.norm:
                x = apply_norm(network.norm.copy(name=name), x, context)
            case spec.Norm(name):
                has_fused_relu = can_fuse_relu and isinstance(following, spec.Act)
                x = BatchNorm(context, x.shape[-1], name=name)(features, has_fused_relu)
            case spec.Act(name):
                if not has_fused_relu:
                    activation = network.activation.copy(name=name)
                    y = context.probe.activation(activation, reference.at_least_float32(x))
                    x = check_output("model.activation", activation, y, x.shape)
                has_fused_relu = False
            case spec.Dropout(name, rate) if context.train:
                x = context.apply_stochastic(Dropout(rate, name=name), x)
            case spec.MaxPool():
                x = _apply_max_pool(x, step, context)
            case spec.ZeroPad():
                x = _apply_zero_pad(x, step)
            case spec.GlobalPool():
                x = reference.at_least_float32(x).mean((1, 2))
            case spec.Dense(name, width):
                initializer = get_initializers(network.conventions.init)[1]
                x = nn.Dense(width, kernel_init=initializer, name=name)(x)
        features = Features(context.probe.output(step, x))
    return features, input_copy


def apply_layers(layers: Layers, features: Features, context: Context) -> Features:
    """Plans and applies `layers`. The output has at least float32 precision."""
    if not layers:
        return features
    (x, moments), _ = apply_steps(plan_steps(layers, features.x, context), features, context)
    return Features(reference.at_least_float32(x), moments)
