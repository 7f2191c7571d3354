"""The `unit` argument of a branch or a shortcut."""

import collections
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral

from jax import Array
from jax.nn.initializers import Initializer

from resnets.models import spec
from resnets.models.context import Context, Features
from resnets.models.layers import Conv
from resnets.models.sequential import apply_layers


@dataclass(frozen=True)
class UnitInfo:
    """What a branch or a shortcut knows of its unit, and the network's layers.

    `index` counts from 0 through the whole network. It is a traced array: compute with it, but
    do not branch on it with Python's `if`. The unit's output has `features` channels, and is
    smaller than its input by the factor `stride`.
    """

    input: Array
    index: Array
    count: int
    training: bool
    features: int
    stride: int
    _make_key: Callable[[], Array]
    _layers: "UnitLayers"
    _call_counts: collections.Counter[str] = field(default_factory=collections.Counter)

    @property
    def key(self) -> Array:
        """A new random key at each use, distinct for every unit and step."""
        return self._make_key()

    def conv(
        self,
        x: Array,
        features: int,
        size: int,
        stride: int = 1,
        *,
        groups: int = 1,
        kernel_init: Initializer | None = None,
        name: str | None = None,
    ) -> Array:
        """A `size`×`size` convolution, padded by (`size` − 1) // 2, named conv1, conv2, etc."""
        counts = features, size, stride, groups
        if x.ndim != 4 or not all(isinstance(n, Integral) and n >= 1 for n in counts):
            raise ValueError(
                f"unit.conv takes an NHWC array and positive integers, not shape {x.shape}, "
                f"features={features}, size={size}, stride={stride} and groups={groups}"
            )
        if x.shape[-1] % groups or features % groups:
            raise ValueError(
                f"unit.conv's groups={groups} must divide both its {x.shape[-1]} input channels "
                f"and features={features}"
            )
        name, window = name or self._make_name("conv"), (size, stride, (size - 1) // 2)
        layer = spec.Conv(name, features, *window, groups=groups, kernel_init=kernel_init)
        return self._layers.apply(layer, x)

    def norm(self, x: Array, *, name: str | None = None) -> Array:
        """The network's normalisation, named norm1, norm2 and so on."""
        return self._layers.apply(spec.Norm(name or self._make_name("norm")), x)

    def act(self, x: Array) -> Array:
        """The network's activation, named act1, act2 and so on."""
        return self._layers.apply(spec.Act(self._make_name("act")), x)

    def project(self, features: int, initial_bias: float | None = None, *, name: str) -> Array:
        """A learned 1×1 convolution of the unit's input, at the resolution of its output."""
        layer = spec.Conv(name, features, 1, self.stride)
        return self._layers.project(layer, initial_bias, self.input)

    def gate(self, values: Array) -> Array:
        """Marks a gate, which gradient flow reports and holds constant in the direct term."""
        return self._layers.gate(values)

    def _make_name(self, kind: str) -> str:
        self._call_counts[kind] += 1
        return f"{kind}{self._call_counts[kind]}"


class UnitLayers:
    """Runs the layers that one `UnitInfo` is asked for, one at a time."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._latest: Features | None = None

    def apply(self, layer: spec.Conv | spec.Norm | spec.Act, x: Array) -> Array:
        if isinstance(layer, spec.Norm) and not self._context.network.has_norm:
            return x
        # A fused convolution's output comes with the moments that BN needs.
        features = self._latest if self._latest and self._latest.x is x else Features(x)
        self._latest = apply_layers((layer,), features, self._context)
        return self._latest.x

    def project(self, layer: spec.Conv, initial_bias: float | None, x: Array) -> Array:
        return Conv(layer, self._context, initial_bias, name=layer.name)(x)

    def gate(self, values: Array) -> Array:
        return self._context.probe.observe_tensor("gate", values)
