"""Splits a unit's backward pass between its shortcut and its branch (He et al. 2016b, Eq. 5)."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from resnets.models.context import Context
from resnets.models.instrumentation import Probe
from resnets.models.network import Network
from resnets.models.segments import Segment, split_segments
from resnets.models.spec import Unit
from resnets.models.variables import Tree

# From the gradient at a unit's output to those on its parameters, at its input through the
# shortcut, and at its input through the branch or a gate. It is a pytree, which `jax.jit` accepts.
type Pullback = Callable[[Array], tuple[Tree, Array, Array]]


class PathTerm(NamedTuple):
    """The gradient exp(log_scale)·values. A product of 333 Jacobians would underflow float64."""

    values: Array
    log_scale: Array


class _Recorder(Probe):
    def __init__(self) -> None:
        self.tensors: dict[str, list[Array]] = {}

    def activation(self, function: Callable[[Array], Array], x: Array) -> Array:
        return self.observe_tensor("activation", function(x))

    def observe_tensor(self, role: str, value: Array) -> Array:
        self.tensors.setdefault(role, []).append(value)
        return value


class _Replayer(Probe):
    """Substitutes the branch output and the gates that `recorder` recorded.

    Every other path from the unit's input, such as `unit.project`, belongs to the direct term.
    """

    def __init__(self, recorder: _Recorder) -> None:
        self._tensors = {role: iter(values) for role, values in recorder.tensors.items()}

    def observe_tensor(self, role: str, value: Array) -> Array:
        return next(self._tensors[role]) if role in ("branch", "gate") else value


def make_flow_context(model: Network, training: bool) -> Context:
    """With `training`, dropout is on and BN takes the statistics of all the images as one group."""
    network = dataclasses.replace(model.description, bn_groups=1)
    return Context(network, model.execution, training, training)


def run_segment(segment: Segment, context: Context, variables: Tree, x: Array, key: Array) -> Array:
    return segment.run(variables, x, context, key, 0, segment.length)


def compute_loss(
    head: Segment, context: Context, variables: Tree, x: Array, labels: Array, key: Array
) -> Array:
    logits = run_segment(head, context, variables, x, key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def linearize_unit(
    segment: Segment, context: Context, variables: Tree, x: Array, index: int, key: Array
) -> tuple[Array, Pullback, dict[str, list[Array]]]:
    """Returns a unit's output, its pullback, and its "branch", "gate" and "activation" tensors."""

    def apply(params: Tree, for_skip: Array, for_branch: Array) -> tuple[Array, Any]:
        def run(x: Array, probe: Probe) -> Array:
            probed = dataclasses.replace(context, probe=probe)
            return segment.apply({**variables, "params": params}, x, index, probed, key)

        y = run(for_branch, recorder := _Recorder())
        if isinstance(segment.block.body, Unit):
            y = run(for_skip, _Replayer(recorder))
        return y, recorder.tensors

    return jax.vjp(apply, variables["params"], x, x, has_aux=True)


def backpropagate_terms(pullback: Pullback, direct: Array, residual: Array) -> tuple[Array, ...]:
    """Returns both terms at the unit's input, and the flattened gradient on its parameters.

    The terms are carried apart: as a difference, a small one would be lost to rounding.
    """
    weights, _, through_branch = pullback(direct + residual)
    return pullback(direct)[1], pullback(residual)[1] + through_branch, ravel_pytree(weights)[0]


def backpropagate_path_term(
    pullback: Pullback, term: PathTerm, from_shorter: PathTerm
) -> tuple[PathTerm, PathTerm]:
    """Computes gₖ ← Sᵀgₖ + Bᵀgₖ₋₁ for the Jacobians S of the shortcut and B of the branch.

    `term` is gₖ and `from_shorter` is Bᵀgₖ₋₁. It returns the new gₖ, whose `log_scale` is the
    logarithm of its norm, and Bᵀgₖ.
    """
    _, through_skip, through_branch = pullback(term.values)
    log_scale = jnp.maximum(term.log_scale, from_shorter.log_scale)
    log_scale = jnp.where(jnp.isinf(log_scale), 0, log_scale)  # Both terms are zero.
    values = jnp.exp(term.log_scale - log_scale) * through_skip
    values += jnp.exp(from_shorter.log_scale - log_scale) * from_shorter.values
    norm = _compute_norm(values)
    normalized = PathTerm(values / jnp.where(norm > 0, norm, 1), log_scale + jnp.log(norm))
    return normalized, PathTerm(through_branch, term.log_scale)


def measure_gradient_flow(
    model: Network, training: bool, variables: Tree, images: Array, labels: Array, key: Array
) -> tuple[Array, list[dict[str, Array]]]:
    """Returns the loss, and for each segment with units, their gradient norms.

    This is a pure function, for use during training. Only each unit's input is stored.
    """
    context = make_flow_context(model, training)
    stem, *segments, head = split_segments(context.network)

    def run_forward(segment: Segment, x: Array, unit: tuple[Tree, Array, None]) -> Any:
        unit_variables, index, _ = unit
        return segment.apply(unit_variables, x, index, context, key), x

    def run_backward(segment: Segment, gradient: Array, unit: tuple[Tree, Array, Array]) -> Any:
        unit_variables, index, x = unit

        def apply(params: Tree, x: Array) -> Array:
            return segment.apply({**unit_variables, "params": params}, x, index, context, key)

        weights, gradient = jax.vjp(apply, unit_variables["params"], x)[1](gradient)
        return gradient, {
            "gradient_norm": _compute_norm(gradient),
            "weight_gradient_norm": _compute_norm(ravel_pytree(weights)[0]),
        }

    x = run_segment(stem, context, stem.select_variables(variables), images, key)
    tape, readings = [], []
    for segment in segments:
        weights = segment.select_variables(variables)
        x, inputs = segment.scan(partial(run_forward, segment), x, weights, None, reverse=False)
        tape.append((segment, weights, inputs))
    loss, gradient = jax.value_and_grad(compute_loss, 3)(
        head, context, head.select_variables(variables), x, labels, key
    )
    for segment, weights, inputs in reversed(tape):
        step = partial(run_backward, segment)
        gradient, norms = segment.scan(step, gradient, weights, inputs, reverse=True)
        readings.append(norms)
    return loss, readings[::-1]


def _compute_norm(x: Array) -> Array:
    """Scales first: squaring would halve the range of exponents."""
    largest = jnp.abs(x).max(initial=0)
    return largest * jnp.sqrt(jnp.square(x / jnp.where(largest > 0, largest, 1)).sum())
