"""What the layers of one forward pass share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from resnets.models.instrumentation import Probe
from resnets.models.spec import NetworkSpec
from resnets.ops.fused_conv import Backend
from resnets.ops.moments import compute_partial_moments


@dataclass(frozen=True)
class Execution:
    """How a network is computed, which changes its results by rounding at most.

    `fast` selects `custom_gradients`. `dtype` is the convolutions'; None follows their input.
    `remat` is what the backward pass recomputes: "none", "activations" or whole "units".
    `backend` supplies the kernels of the fused convolution, if any are used.
    """

    fast: bool = False
    dtype: Any = None
    remat: str = "none"
    unroll: int = 1
    backend: Backend | None = None


@dataclass(frozen=True)
class MicroBatch:
    """Pass `index` of `count` over a batch, with every `count`-th group: `group_count` in all."""

    index: Array
    count: int
    group_count: int

    def select(self, x: Array) -> Array:
        """Returns this pass's rows of the whole batch `x`."""
        grouped = x.reshape(self.group_count, self.count, -1, *x.shape[1:])
        return grouped[:, self.index].reshape(-1, *x.shape[1:])

    def tile(self, x: Array) -> Array:
        """Returns a whole batch that has `x` as the rows of every pass."""
        grouped = x.reshape(self.group_count, -1, *x.shape[1:])
        return jnp.repeat(grouped, self.count, axis=0).reshape(-1, *x.shape[1:])


class Features(NamedTuple):
    """An NHWC array, and its partial moments if a fused convolution has computed them."""

    x: Array
    moments: Array | None = None


@dataclass(frozen=True)
class Context:
    """What every layer of one forward pass shares."""

    network: NetworkSpec
    execution: Execution
    train: bool
    batch_statistics: bool
    probe: Probe = Probe()
    micro_batch: MicroBatch | None = None

    @property
    def bn_groups(self) -> int:
        pass_count = self.micro_batch.count if self.micro_batch else 1
        is_grouped = self.train and self.batch_statistics
        return max(1, self.network.bn_groups // pass_count) if is_grouped else 1

    @property
    def backend(self) -> Backend | None:
        """A fused operation would hide from a probe the values that it watches."""
        return self.execution.backend if type(self.probe) is Probe else None

    def ensure_moments(self, features: Features) -> Features:
        if features.moments is not None:
            return features
        assert self.backend is not None
        parts = self.backend.count_parts(len(features.x), self.bn_groups)
        return Features(features.x, compute_partial_moments(features.x, self.bn_groups, parts))

    def apply_stochastic(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Calls `function` so that it draws each example's random values of the whole batch."""
        if self.micro_batch is None:
            return function(*arrays)
        return self.micro_batch.select(function(*map(self.micro_batch.tile, arrays)))
