"""The points at which an analysis may observe or change a forward pass."""

from collections.abc import Callable

from jax import Array

from resnets.models.spec import Layer


class Probe:
    """Changes nothing. A subclass that keeps values must be given one unit at a time."""

    def activation(self, function: Callable[[Array], Array], x: Array) -> Array:
        return function(x)

    def output(self, layer: Layer, y: Array) -> Array:
        return y

    def observe_tensor(self, role: str, value: Array) -> Array:
        """Receives what a shortcut uses beside the skip path: the "branch" or a "gate"."""
        return value
