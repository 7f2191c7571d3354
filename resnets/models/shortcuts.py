"""How a unit joins its two paths (He et al. 2016b, Figure 2).

The 1×1 convolution of Figure 2(e) changes the skip path and not the join: see `ResNetLayout`.
"""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from resnets.models.unit_info import UnitInfo
from resnets.ops import reference


class Shortcut(nn.Module):
    """The base class of shortcuts, which join a unit's two paths.

    `__call__` takes `skip` and `branch`, both of shape (N, H, W, C), and the unit's `UnitInfo`. It
    returns an array of that shape.

    Example:
        >>> class HalfBranch(resnets.Shortcut):
        ...     def __call__(self, skip, branch, unit):
        ...         return skip + 0.5 * branch
    """

    def __call__(self, skip: Array, branch: Array, unit: UnitInfo) -> Array:
        raise NotImplementedError("define __call__(self, skip, branch, unit)")


class Identity(Shortcut):
    """Figure 2(a)."""

    def __call__(self, skip: Array, branch: Array, unit: UnitInfo) -> Array:
        return skip + branch


class NoShortcut(Shortcut):
    """The plain network."""

    def __call__(self, skip: Array, branch: Array, unit: UnitInfo) -> Array:
        return branch


class Scaled(Shortcut):
    """Figure 2(b), and Eq. 6."""

    shortcut_scale: float
    branch_scale: float

    def __call__(self, skip: Array, branch: Array, unit: UnitInfo) -> Array:
        return weighted_sum(branch, skip, self.branch_scale, self.shortcut_scale)


class Gate(Shortcut):
    """g = sigmoid(W·x + b). Figure 2(c) if `exclusive`, else 2(d), which leaves the branch be."""

    exclusive: bool
    initial_bias: float

    @nn.compact
    def __call__(self, skip: Array, branch: Array, unit: UnitInfo) -> Array:
        logits = unit.project(branch.shape[-1], self.initial_bias, name="gate")
        gate = unit.gate(jax.nn.sigmoid(logits))
        return (1 - gate) * skip + (gate * branch if self.exclusive else branch)


class DropoutShortcut(Shortcut):
    """Figure 2(f). Plain dropout scales by 1 − rate on average; inverted dropout by 1."""

    rate: float
    inverted: bool

    def __call__(self, skip: Array, branch: Array, unit: UnitInfo) -> Array:
        keep = 1 - self.rate
        skip = (
            reference.apply_dropout_mask(unit.key, skip, self.rate)
            if unit.training
            else keep * skip
        )
        return (skip / keep if self.inverted else skip) + branch


def weighted_sum(branch: Array, skip: Array, alpha: float = 1.0, beta: float = 1.0) -> Array:
    """Returns α·branch + β·skip for NHWC arrays in the shape of `branch` (Darknet's shortcut rule).

    Where shapes differ, the smaller map lines up with every r-th pixel of the larger from (0, 0),
    and channels line up from the first. Whatever has no partner in `skip` is left as it is,
    without α.

    Example:
        >>> resnets.weighted_sum(jnp.ones((1, 4, 4, 8)), jnp.ones((1, 8, 8, 4)), beta=0.5).shape
        (1, 4, 4, 8)
    """
    branch, skip = jnp.asarray(branch), jnp.asarray(skip)
    if branch.shape == skip.shape:
        return alpha * branch + beta * skip
    if branch.ndim != 4 or skip.ndim != 4 or len(branch) != len(skip):
        raise ValueError(
            f"Arrays of unequal shape must be NHWC with one batch size: got {branch.shape} "
            f"and {skip.shape}."
        )

    def get_overlap(array: Array, other: Array) -> tuple[slice, ...]:
        pixels = []
        for side, other_side in zip(array.shape[1:3], other.shape[1:3], strict=True):
            ratio = max(1, side // other_side)
            pixels.append(slice(0, min(side, other_side) * ratio, ratio))
        return slice(None), *pixels, slice(0, min(array.shape[3], other.shape[3]))

    overlap = get_overlap(branch, skip)
    mixed = alpha * branch[overlap] + beta * skip[get_overlap(skip, branch)]
    return branch.astype(mixed.dtype).at[overlap].set(mixed)
