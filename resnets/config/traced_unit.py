"""The `unit` that a part gets while it is traced for its identity.

Its layers stand in for the network's, which are other settings. They must compute the same in
every release.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from resnets.models import spec
from resnets.models.unit_info import UnitInfo

_DEFAULT_INIT = nn.initializers.uniform(0.731)  # Unlike any `kernel_init` that a user would pass.


def make_traced_unit(scope: nn.Module, *fields: Any) -> UnitInfo:
    """`fields` are the public ones of `UnitInfo`."""
    arguments: Any = *fields, partial(scope.make_rng, "dropout"), _TracedLayers()
    return UnitInfo(*arguments)


class _TracedLayers:
    def apply(self, layer: spec.Conv | spec.Norm | spec.Act, x: Array) -> Array:
        return _Layer(layer, name=layer.name)(x)

    def project(self, layer: spec.Conv, initial_bias: float | None, x: Array) -> Array:
        subsampled = x[:, :: layer.stride, :: layer.stride]
        return _Projection(layer.features, initial_bias, name=layer.name)(subsampled)

    def gate(self, values: Array) -> Array:
        return values


class _Layer(nn.Module):
    layer: spec.Conv | spec.Norm | spec.Act

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if isinstance(conv := self.layer, spec.Conv):
            shape = conv.size, conv.size, x.shape[-1] // conv.groups, conv.features
            kernel = self.param("kernel", conv.kernel_init or _DEFAULT_INIT, shape, jnp.float32)
            return jax.lax.conv_general_dilated(
                x.astype(jnp.float32),
                kernel / (conv.size**2 * shape[2]),  # This keeps a deep branch's outputs small.
                (conv.stride,) * 2,
                [(conv.padding,) * 2] * 2,
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                feature_group_count=conv.groups,
            )
        if isinstance(self.layer, spec.Norm):
            return x * self.param("scale", nn.initializers.ones, x.shape[-1:]) + 0.5
        return jnp.tanh(x) + 0.25 * x


class _Projection(nn.Module):
    features: int
    initial_bias: float | None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = x @ self.param("kernel", nn.initializers.normal(0.3), (x.shape[-1], self.features))
        if self.initial_bias is None:
            return y
        return y + self.param("bias", nn.initializers.constant(self.initial_bias), y.shape[-1:])
