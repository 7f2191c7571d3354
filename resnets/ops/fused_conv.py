"""y = conv(relu(batch_norm(x)), kernel) + skip as one operation, with the moments of y.

BN then makes no pass over memory of its own. A backend supplies the two kernels, and this module
joins them under `jax.custom_vjp`, so the operation has reverse-mode derivatives only.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

# Names by which a rematerialisation policy keeps what is expensive to recompute.
CONV_OUTPUT, MOMENTS = "conv_output", "moments"


@dataclass(frozen=True)
class ConvShape:
    """The static arguments of one convolution, whose BN normalises `groups` parts of the batch."""

    batch: int
    height: int
    width: int
    in_channels: int
    out_channels: int
    size: int
    stride: int
    padding: int
    groups: int

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        slack = 2 * self.padding - self.size
        height, width = ((side + slack) // self.stride + 1 for side in (self.height, self.width))
        return self.batch, height, width, self.out_channels


class Weights(NamedTuple):
    """An HWIO kernel, and the scale and bias of the BN before it, which are None without a BN."""

    kernel: Array
    scale: Array | None = None
    bias: Array | None = None


class Operands(NamedTuple):
    """The arrays of one call, or their cotangents.

    `stack` is (stacked weights, index), of which `weights` is that slice. A kernel reads the
    stack, which saves XLA an operation for each slice. Gradients reach `weights` alone.
    """

    x: Array
    x_moments: Array | None
    weights: Weights
    skip: Array | None = None
    stack: tuple[Weights, Array] | None = None

    def get_stack(self) -> tuple[Weights, Array]:
        """Weights that belong to no stack are laid out as a stack of one."""
        return self.stack or (self.weights, jnp.zeros((), jnp.int32))


class Results(NamedTuple):
    """The outputs of one call, or their cotangents, of which the absent ones are None.

    `y_moments` are partial moments. `statistics` are the mean and variance that normalised x,
    [groups, 2, channels], and carry no gradient. `x` is the input again: the backward kernel adds
    the gradient of this copy to that of the input, which saves a pass over memory.
    """

    y: Array
    y_moments: Array
    statistics: Any
    x: Array


class Backend(Protocol):
    """An implementation of the operation for one platform."""

    @property
    def DTYPE(self) -> Any:
        """The dtype in which it multiplies."""

    @property
    def MIN_CHANNELS(self) -> int: ...

    def supports(self, shape: ConvShape) -> bool: ...

    def count_parts(self, batch: int, groups: int) -> int:
        """Returns the number of parts of a BN group in partial moments."""

    def run_forward(self, shape: ConvShape, operands: Operands) -> tuple[Array, Array, Any]:
        """Returns y, its partial moments and the statistics of x."""

    def run_backward(
        self, shape: ConvShape, operands: Operands, y: Array, statistics: Any, cotangents: Results
    ) -> Operands: ...


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def fused_conv(backend: Backend, shape: ConvShape, operands: Operands) -> Results:
    """Applies BN and ReLU if `weights.scale` is given, convolves, and adds `skip` if it is given.

    With a skip, y is float32. Without one, it has the dtype in which the backend multiplies.
    """
    return Results(*backend.run_forward(shape, operands), operands.x)


def _forward(backend: Backend, shape: ConvShape, primals: Any) -> tuple[Results, Any]:
    operands = custom_vjp_primal_tree_values(primals)
    y, *moments = backend.run_forward(shape, operands)
    y = checkpoint_name(y, CONV_OUTPUT)
    y_moments, statistics = checkpoint_name(moments, MOMENTS)
    # The backward pass needs to know that there was a skip, but not its value.
    saved = operands._replace(skip=None if operands.skip is None else ())
    return Results(y, y_moments, statistics, operands.x), (saved, y, statistics)


def _backward(backend: Backend, shape: ConvShape, saved: Any, cotangents: Any) -> tuple[Operands]:
    operands, y, statistics = saved
    dy, dy_moments, _, dx = (None if isinstance(c, SymbolicZero) else c for c in cotangents)
    dy = jnp.zeros_like(y) if dy is None else dy
    nonzero: Any = Results(dy, dy_moments, None, dx)  # type: ignore[arg-type]
    return (backend.run_backward(shape, operands, y, statistics, nonzero),)


fused_conv.defvjp(_forward, _backward, symbolic_zeros=True)
