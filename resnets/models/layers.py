"""The layers that have variables, which they declare apart from computing."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.nn.initializers import Initializer, variance_scaling

from resnets.models import spec
from resnets.models.context import Context, Features
from resnets.ops import custom_gradients, reference
from resnets.ops.grouped_conv import grouped_conv

_XAVIER = variance_scaling(1, "fan_in", "uniform")
# For convolutions, then for the dense layer. No normal here is truncated.
INITIALIZERS: dict[str, tuple[Initializer, Initializer]] = {
    "torch": (
        variance_scaling(2, "fan_out", "normal"),
        variance_scaling(1 / 3, "fan_in", "uniform"),
    ),
    "msra": (variance_scaling(2, "fan_in", "normal"), jax.nn.initializers.normal(0.01)),
    "xavier": (_XAVIER, _XAVIER),
}


def get_initializers(init: str | Initializer | None) -> tuple[Initializer, Initializer]:
    return (init, init) if callable(init) else INITIALIZERS[init or "torch"]


def declare_parameter(
    module: nn.Module, name: str, initializer: Initializer, shape: tuple[int, ...]
) -> Array:
    """Equals `module.param`, which traces `initializer` at every call just to check the shape."""
    value: Any = module.get_variable("params", name)
    if getattr(value, "shape", None) == shape:
        return value
    return module.param(name, initializer, shape, jnp.float32)


def convolve(x: Array, kernel: Array, stride: int, padding: int, fast: bool) -> Array:
    return (custom_gradients.conv if fast else reference.conv)(x, kernel, stride, padding)


class Conv(nn.Module):
    layer: spec.Conv
    context: Context
    initial_bias: float | None = None

    @nn.compact
    def declare_parameters(self, in_channels: int) -> tuple[Array, Array | None]:
        """Returns the HWIO kernel, and the bias or None."""
        layer = self.layer
        initializer = (
            layer.kernel_init or get_initializers(self.context.network.conventions.init)[0]
        )
        shape = (layer.size, layer.size, in_channels // layer.groups, layer.features)
        kernel = declare_parameter(self, "kernel", initializer, shape)
        if self.initial_bias is None:
            return kernel, None
        constant = nn.initializers.constant(self.initial_bias)
        return kernel, declare_parameter(self, "bias", constant, (layer.features,))

    def __call__(self, x: Array) -> Array:
        layer, execution = self.layer, self.context.execution
        kernel, bias = self.declare_parameters(x.shape[-1])
        dtype = execution.dtype or jnp.result_type(x, kernel)
        x, kernel = x.astype(dtype), kernel.astype(dtype)
        y = None
        if layer.groups > 1 and self.context.backend and jax.default_backend() == "cpu":
            y = grouped_conv(self.context.backend, x, kernel, layer.stride, layer.padding)
        if y is None:
            y = convolve(x, kernel, layer.stride, layer.padding, execution.fast)
        return y if bias is None else y + bias


class BatchNorm(nn.Module):
    """BN over groups of the batch, with an unbiased running variance as in Torch and Caffe."""

    context: Context
    channels: int

    def setup(self) -> None:
        shape = (self.channels,)
        self.scale = declare_parameter(self, "scale", nn.initializers.ones, shape)
        self.bias = declare_parameter(self, "bias", nn.initializers.zeros, shape)
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        self.var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        if self.context.network.conventions.bn_average == "caffe":
            self.variable("batch_stats", "weight", jnp.zeros, (1,), jnp.float32)

    def __call__(self, features: Features, fused_relu: bool = False) -> Array:
        (x, moments), groups = features, self.context.bn_groups
        if not self.context.batch_statistics or self.is_initializing():
            return reference.normalize(x, self.mean.value, self.var.value, self.scale, self.bias)
        if self.context.execution.fast:
            y, *batch = custom_gradients.batch_norm(
                x, self.scale, self.bias, groups, fused_relu, moments
            )
        else:
            y, *batch = reference.batch_norm(x, self.scale, self.bias, groups)
        self.update_running_statistics(x, *batch)
        return y

    def get_partial_moments(self, features: Features) -> Array | None:
        """Returns the moments with which a fused convolution normalises `features`."""
        if self.context.batch_statistics:
            return self.context.ensure_moments(features).moments
        return jnp.stack([self.mean.value, self.var.value])[None, None]

    @property
    def updates_statistics(self) -> bool:
        return self.context.batch_statistics and self.is_mutable_collection("batch_stats")

    def update_running_statistics(self, x: Array, mean: Array, variance: Array) -> None:
        if self.updates_statistics:
            mean, variance = (m.reshape(self.context.bn_groups, -1) for m in (mean, variance))
            value_count = math.prod(x.shape[:-1]) // self.context.bn_groups
            updated = average_statistics(self.variables["batch_stats"], mean, variance, value_count)
            for name, value in updated.items():
                self.put_variable("batch_stats", name, value)


def average_statistics(
    running: Any, mean: Array, variance: Array, value_count: int
) -> dict[str, Array]:
    """Returns a BN's `running` statistics after a batch whose moments are [..., groups, channels].

    Each group has `value_count` values a channel.
    """
    updated, rate = {}, 0.1
    if "weight" in running:
        # Caffe divides decayed sums by their decayed count: a running mean at this rate.
        updated["weight"] = 0.999 * running["weight"] + 1
        rate = 1 / updated["weight"]
    unbiased = variance * (value_count / max(value_count - 1, 1))
    for name, batch in ("mean", mean), ("var", unbiased):
        batch = jax.lax.stop_gradient(batch).astype(running[name].dtype)
        if running[name].ndim < batch.ndim:  # Else the caller keeps the groups apart.
            batch = batch.mean(-2)
        updated[name] = (1 - rate) * running[name] + rate * batch
    return updated


class Dropout(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return reference.apply_dropout_mask(self.make_rng("dropout"), x, self.rate) / (
            1 - self.rate
        )
