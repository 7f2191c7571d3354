"""Activations. Each site in a network gets a copy, with separate parameters."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

Params = dict[str, Array]


class Activation(nn.Module):
    """The base class of activations. `__call__` maps an (N, H, W, C) array to one of that shape.

    Example:
        >>> class Swish(resnets.Activation):
        ...     @nn.compact
        ...     def __call__(self, x):
        ...         return x * nn.sigmoid(self.param("beta", nn.initializers.ones, ()) * x)
    """

    @nn.nowrap
    def constrain(self, params: Params) -> Params:
        """Maps one site's parameters to allowed values, after every update."""
        return params


class Function(Activation):
    """A function without parameters, such as `jax.nn.gelu`."""

    function: Callable[[Array], Array]

    def __call__(self, x: Array) -> Array:
        return self.function(x)


class ReLU(Activation):
    def __call__(self, x: Array) -> Array:
        return jax.nn.relu(x)


class LeakyReLU(Activation):
    """With Large All-CNN's leak."""

    def __call__(self, x: Array) -> Array:
        return jax.nn.leaky_relu(x, 1 / 3)


def elu(x: Array) -> Array:
    # The clamp keeps the unused side finite. `expm1` would lose the gradient near −40.
    return jnp.where(x >= 0, x, jnp.exp(jnp.where(x >= 0, 0, x)) - 1)


class ELU(Activation):
    def __call__(self, x: Array) -> Array:
        return elu(x)


class PReLU(Activation):
    """One learned slope a site, as in Torch."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        slope = self.param("slope", nn.initializers.constant(0.25), (), jnp.float32)
        return jnp.where(x > 0, x, slope * x)


class PELU(Activation):
    """a · ELU(x / b), with learned scalars (Trottier et al. 2016).

    `form` says whether b divides or multiplies the input, then the same for a and the output.
    """

    form: str = "div_mul"

    @nn.compact
    def __call__(self, x: Array) -> Array:
        factors = {}
        for name, multiplies in self._parse_form().items():
            value = self.param(name, nn.initializers.ones, (), jnp.float32)
            factors[name] = value if multiplies else 1 / value
        return factors["a"] * elu(factors["b"] * x)

    @nn.nowrap
    def constrain(self, params: Params) -> Params:
        """The author's reset, which is not a clip: 0.105 stays, 0.1 becomes 0.11."""
        reset = {}
        for name, multiplies in self._parse_form().items():
            value = jnp.where(params[name] <= 0.1, 0.11, params[name])
            reset[name] = jnp.where(value >= 2, 1.99, value) if multiplies else value
        return reset

    @nn.nowrap
    def _parse_form(self) -> dict[str, bool]:
        on_input, on_output = self.form.split("_")
        return {"a": on_output == "mul", "b": on_input == "mul"}


WITHOUT_ARGUMENTS: dict[str, type[Activation]] = {
    "relu": ReLU,
    "leaky_relu": LeakyReLU,
    "elu": ELU,
    "prelu": PReLU,
}
