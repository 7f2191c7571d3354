"""User-defined residual branches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import errors
from flax import linen as nn
from jax import Array

from resnets.models import spec
from resnets.models.context import Context
from resnets.models.flax_layers import adapt_flax_layers
from resnets.models.signatures import check_output
from resnets.models.unit_info import UnitInfo, UnitLayers


class Branch(nn.Module):
    """The base class of residual functions F(x). The ordering's steps before and after it apply.

    `__call__` takes `x`, of shape (N, H, W, C), and the unit's `UnitInfo`. It returns an array of
    shape (N, ⌈H / unit.stride⌉, ⌈W / unit.stride⌉, unit.features), and may use any Flax layer.

    Example:
        >>> class TwoConvolutions(resnets.Branch):
        ...     @nn.compact
        ...     def __call__(self, x, unit):
        ...         x = unit.act(unit.norm(unit.conv(x, unit.features, 3, stride=unit.stride)))
        ...         return unit.conv(x, unit.features, 3)
    """

    def __call__(self, x: Array, unit: UnitInfo) -> Array:
        raise NotImplementedError("define __call__(self, x, unit)")


def call_branch(owner: nn.Module, part: nn.Module, x: Array, unit: UnitInfo) -> Array:
    """Calls a copy of `part` in the scope of `owner`, where a built-in branch has its variables."""
    branch = part.copy(name="branch")
    nn.share_scope(owner, branch)
    sides = (-(-side // unit.stride) for side in x.shape[1:3])
    return check_output("model.branch", part, branch(x, unit), (len(x), *sides, unit.features))


def apply_branch(
    owner: nn.Module,
    layer: spec.CustomBranch,
    context: Context,
    index: Array,
    unit_input: Array,
    x: Array,
) -> Array:
    """Applies the network's branch. Call it from the compact method of `owner`."""

    def run(owner: nn.Module, context: Context, unit_input: Array, x: Array) -> Array:
        network = context.network
        assert network.branch is not None
        unit = UnitInfo(
            unit_input,
            index,
            network.unit_count,
            context.train,
            layer.features,
            layer.stride,
            lambda: owner.make_rng("dropout"),
            UnitLayers(context),
        )
        with adapt_flax_layers(context):
            return call_branch(owner, network.branch, x, unit)

    if context.micro_batch and _needs_key(run, owner.variables, context, unit_input, x):
        whole = dataclasses.replace(context, micro_batch=None)
        return context.apply_stochastic(lambda *arrays: run(owner, whole, *arrays), unit_input, x)
    return run(owner, context, unit_input, x)


class _Owner(nn.Module):
    @nn.compact
    def __call__(self, run: Callable[..., Array], *arguments: Any) -> Array:
        return run(self, *arguments)


def _needs_key(run: Callable[..., Array], variables: Any, *arguments: Any) -> bool:
    """Returns whether `run` draws random values, other than the masks of `nn.Dropout`."""
    try:
        jax.eval_shape(lambda: _Owner().apply(variables, run, *arguments, mutable=True)[0])
    except errors.InvalidRngError:
        return True
    return False
