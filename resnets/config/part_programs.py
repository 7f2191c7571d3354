"""Builds, for each kind of user-defined part, a function that makes every call that a run makes.

These functions use none of the package's layers, so that no release changes a part's digest. For
the same reason, they and the reference inputs must compute the same in every release.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import Array

from resnets.config.traced_unit import make_traced_unit
from resnets.models import activations, variables
from resnets.models.branches import call_branch
from resnets.models.network import Network
from resnets.models.shortcuts import Identity
from resnets.models.signatures import check_output, make_mode_arguments
from resnets.models.spec import Act, Conv, Dense, NetworkSpec, Norm, Unit

_REFERENCE_BATCH_SIZE, _REFERENCE_UNIT_COUNT, _OPTIMIZER_STEPS = 8, 6, 12


@dataclass(frozen=True)
class Program:
    """A `function(index, inputs)` of an int32 scalar, and the shapes of its `inputs`."""

    function: Callable[[Array, Any], Any]
    inputs: Any


class _Scope(nn.Module):
    """Calls `body` at `subpath`, on which a part may depend through `self.path`."""

    subpath: tuple[str, ...]
    body: Callable[..., Array]

    @nn.compact
    def __call__(self, *arguments: Any) -> Array:
        if not self.subpath:
            return self.body(self, *arguments)
        return _Scope(self.subpath[1:], self.body, name=self.subpath[0])(*arguments)


def make_reference_programs(setting: str, part: Any) -> list[Program]:
    """Returns a program on small fixed shapes: without `setting`, one for each kind of part."""
    x, y = (_make_array(_REFERENCE_BATCH_SIZE, *shape) for shape in ((8, 8, 16), (4, 4, 32)))
    site = ("stage2", "first"), x, y, 2, _REFERENCE_UNIT_COUNT
    shapes = {"conv": {"kernel": (3, 3, 4, 8)}, "norm": {"scale": (8,), "bias": (8,)}}
    params = variables.map_with_path(lambda _, shape: _make_array(*shape), {"stem": shapes})
    programs = {
        "model.activation": _make_activation_program(part, ("stem", "act"), x),
        "model.shortcut": _make_shortcut_program(part, *site),
        "model.branch": _make_branch_program(part, *site),
        "model.norm": _make_norm_program(part, ("stem", "norm"), x),
        "train.optimizer": Program(partial(_run_optimizer, part), (params, params)),
        "model.init": Program(partial(_run_initializer, part), params["stem"]["conv"]),
    }
    return [programs[setting]] if setting in programs else list(programs.values())


def make_network_programs(
    setting: str, part: Any, network: NetworkSpec, batch_size: int
) -> Iterator[Program]:
    """Yields a program for each site of the part in `network`. Stacked units are one site."""
    if setting == "train.optimizer":
        params = jax.eval_shape(
            variables.unstack, Network(network).compute_variable_shapes()["params"]
        )
        yield Program(partial(_run_optimizer, part), (params, params))
        return
    if setting == "model.init":
        yield Program(partial(_run_initializer, part), _list_kernels(network))
        return
    input_shape = network.input_shape
    for block, layer_shapes, output_shape in network.shapes():
        if setting in _LAYER_PROGRAMS:
            kind, make_program = _LAYER_PROGRAMS[setting]
            for name in (layer.name for layer in block.layers if isinstance(layer, kind)):
                x = _make_array(batch_size, *layer_shapes[name])
                yield make_program(part, (*block.path, name), x)
        elif isinstance(unit := block.body, Unit):
            x, y = _make_array(batch_size, *input_shape), _make_array(batch_size, *output_shape)
            make = _make_branch_program if setting == "model.branch" else _make_shortcut_program
            yield make(part, block.path, x, y, unit.stride, network.unit_count)
        input_shape = output_shape


def compute_branch_shapes(network: NetworkSpec) -> Any:
    """Returns the parameters' shapes with no user-defined part but the branch, which may fail."""
    modules: dict[str, Any] = {
        "activation": activations.ReLU(parent=None),
        "shortcut": Identity(parent=None),
        "branch": network.branch,
    }
    return Network(replace(network.without_parts(), **modules)).compute_variable_shapes()["params"]


def _list_kernels(network: NetworkSpec) -> list[jax.ShapeDtypeStruct]:
    """Returns the distinct shapes of the kernels of the layers that `network` lists."""
    params = compute_branch_shapes(network)
    shapes = {
        variables.get_subtree(params, (*block.path, layer.name))["kernel"].shape[-rank:]
        for block in network.blocks()
        for layer in block.layers
        if (rank := {Conv: 4, Dense: 2}.get(type(layer)))
    }
    return [_make_array(*shape) for shape in sorted(shapes)]


def _make_array(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _make_activation_program(part: Any, path: tuple[str, ...], x: Any) -> Program:
    module = part if isinstance(part, nn.Module) else activations.Function(part, parent=None)

    def activate(scope: nn.Module, index: Array, training: bool, x: Array) -> Array:
        return check_output("model.activation", module, module.copy(name=path[-1])(x), x.shape)

    def constrain(params: Any) -> Any:
        site = variables.get_subtree(params, path)
        is_constrained = site and isinstance(module, activations.Activation)
        return module.constrain(site) if is_constrained else site

    return Program(partial(_run_module, _Scope(path[:-1], activate), constrain), (x, x))


def _make_norm_program(part: nn.Module, path: tuple[str, ...], x: Any) -> Program:
    def normalize(scope: nn.Module, index: Array, training: bool, x: Array) -> Array:
        y = part.copy(name=path[-1])(x, **make_mode_arguments(part, training))
        return check_output("model.norm", part, y, x.shape)

    run = partial(_run_module, _Scope(path[:-1], normalize), lambda params: {}, has_key=False)
    return Program(run, (x, x))


_LAYER_PROGRAMS = {
    "model.activation": (Act, _make_activation_program),
    "model.norm": (Norm, _make_norm_program),
}


def _make_shortcut_program(
    part: nn.Module, path: tuple[str, ...], x: Any, y: Any, stride: int, unit_count: int
) -> Program:
    def join(scope: nn.Module, index: Array, training: bool, *arrays: Array) -> Array:
        unit_input, skip, branch = arrays
        unit = make_traced_unit(scope, unit_input, index, unit_count, training, y.shape[-1], stride)
        joined = part.copy(name="shortcut")(skip, branch, unit)
        return check_output("model.shortcut", part, joined, y.shape)

    return Program(partial(_run_module, _Scope(path, join), lambda params: {}), (y, x, y, y))


def _make_branch_program(
    part: nn.Module, path: tuple[str, ...], x: Any, y: Any, stride: int, unit_count: int
) -> Program:
    def run(scope: nn.Module, index: Array, training: bool, unit_input: Array, x: Array) -> Array:
        unit = make_traced_unit(scope, unit_input, index, unit_count, training, y.shape[-1], stride)
        return call_branch(scope, part, x, unit)

    return Program(partial(_run_module, _Scope(path, run), lambda params: {}), (y, x, x))


def _run_initializer(initializer: Any, index: Array, kernels: Any) -> list[Array]:
    arrays = []
    for kernel in jax.tree.leaves(kernels):
        arrays.append(initializer(jax.random.key(index), kernel.shape, jnp.float32))
        if (actual := getattr(arrays[-1], "shape", type(arrays[-1]).__name__)) != kernel.shape:
            raise TypeError(f"for shape {kernel.shape} it returned {actual}")
    return arrays


def _run_module(
    module: nn.Module,
    constrain: Callable[[Any], Any],
    index: Array,
    inputs: tuple[Array, ...],
    has_key: bool = True,
) -> dict[str, Any]:
    """Returns initial and constrained variables, outputs in both modes, and gradients."""
    cotangent, *arrays = inputs
    key = jax.random.key(index)
    initial = dict(module.init({"params": key, "dropout": key}, index, False, *arrays))
    # An initial value of zero, such as ReZero's, would mask the rest of the computation.
    params = jax.tree.map(lambda p: p + (index - 2.5) / 2, initial.get("params", {}))
    outputs = {"initial": initial, "constrained": constrain(params)}

    def apply(training: bool, params: Any, arrays: list[Array]) -> tuple[Array, Any]:
        y, updated = module.apply(
            {"params": params, "batch_stats": initial.get("batch_stats", {})},
            index,
            training,
            *arrays,
            rngs={"dropout": key} if has_key else {},
            mutable=["batch_stats"] if training else [],
        )
        return y.astype(cotangent.dtype), updated

    y, pullback, updated = jax.vjp(partial(apply, True), params, arrays, has_aux=True)
    return outputs | {
        "evaluation": apply(False, params, arrays)[0],
        "training": (y, updated, pullback(cotangent)),
    }


def _run_optimizer(factory: Any, index: Array, inputs: tuple[Any, Any]) -> Any:
    """Calls `init`, then `update` in a loop, so that the step count and the state are traced."""
    params, gradients = inputs
    with jax.ensure_compile_time_eval():  # A factory may read the schedule as a Python float.
        optimizer = factory(lambda step: 0.1 / (1 + jnp.asarray(step, jnp.float32)))
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"it must return an Optax optimiser, not {optimizer!r}")

    def update(carry: tuple[Any, Any], scale: Array) -> tuple[tuple[Any, Any], None]:
        state, total = carry
        scaled = jax.tree.map(lambda gradient: scale * gradient, gradients)
        updates, state = optimizer.update(scaled, state, params)
        return (state, optax.apply_updates(total, updates)), None

    scales = jnp.cos(jnp.arange(_OPTIMIZER_STEPS, dtype=jnp.float32))
    initial = optimizer.init(params), jax.tree.map(jnp.zeros_like, params)
    (state, total_update), _ = jax.lax.scan(update, initial, scales)
    return jax.tree.leaves(state), total_update
