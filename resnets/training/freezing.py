"""Holds the variables that `train.freeze` names constant."""

from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

from resnets.errors import ConfigError
from resnets.models import variables
from resnets.models.variables import Tree

BN_STATISTICS = "bn_statistics"
type Patterns = tuple[str, ...]


def _compute_masks(patterns: Patterns, tree: Tree) -> dict[tuple[str, ...], np.ndarray]:
    """Returns, by path, whether each unit's part of that array is frozen."""

    def is_match(name: str) -> bool:
        return any(fnmatchcase(f"{name}/", f"{pattern.rstrip('/')}/*") for pattern in patterns)

    masks, has_stages = {}, bool(tree.keys() - {"stem", "head"})
    for path, leaf in traverse_util.flatten_dict(tree).items():
        if path[0] in ("stem", "head"):
            names = ["/".join(path)] if has_stages else ["/".join(path), "/".join(path[1:])]
            masks[path] = np.array(any(map(is_match, names)))
        else:
            numbers = range(2, 2 + leaf.shape[0]) if path[1] == "rest" else [1]
            names = ["/".join([path[0], f"unit{number}", *path[2:]]) for number in numbers]
            masks[path] = np.reshape(list(map(is_match, names)), (-1, *[1] * (leaf.ndim - 1)))
    return masks


def replace_frozen(patterns: Patterns, params: Tree, replacements: Tree) -> Tree:
    """Returns `params` with the frozen values taken from `replacements`."""
    if not patterns:
        return params
    masks, arrays = _compute_masks(patterns, params), traverse_util.flatten_dict(replacements)

    def select(path: tuple[str, ...], value: Any) -> Any:
        mask, replacement = masks[path], arrays[path]
        if mask.all():  # Unlike `where`, this removes the array from the backward pass.
            return replacement
        return jnp.where(mask, replacement, value) if mask.any() else value

    return variables.map_with_path(select, params)


def select_frozen_statistics(patterns: Patterns, batch_stats: Tree) -> Tree:
    """Returns the statistics of the stem, stages and head in which every BN is frozen.

    A stage's units are one compiled loop, so they all normalise in the same way.
    """
    masks = _compute_masks(("*",) if BN_STATISTICS in patterns else patterns, batch_stats)
    moving = {path[0] for path, mask in masks.items() if not mask.all()}
    return {name: block for name, block in batch_stats.items() if name not in moving}


def hide_frozen(
    patterns: Patterns, optimizer: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Shows `optimizer` zeros for the frozen weights, so that their decay enters no global norm.

    Unlike `optax.masked`, this keeps the state's layout, and can freeze one unit of a stack.
    """
    if not patterns:
        return optimizer

    def hide(params: Any) -> Tree:
        return replace_frozen(patterns, params, optax.tree.zeros_like(params))

    return optax.GradientTransformation(
        lambda params: optimizer.init(hide(params)),
        lambda grads, state, params=None: optimizer.update(grads, state, hide(params)),
    )


def describe_frozen(patterns: Patterns, shapes: Tree) -> str:
    """Returns what is frozen. Refuses a pattern without a match, and freezing everything."""
    params, batch_stats = shapes["params"], shapes.get("batch_stats", {})
    for pattern in patterns:
        if pattern == BN_STATISTICS and batch_stats:
            continue
        if not any(mask.any() for mask in _compute_masks((pattern,), params).values()):
            names = ", ".join([*params, *([BN_STATISTICS] if batch_stats else [])])
            raise ConfigError(
                f"train.freeze: {pattern!r} matches no parameter; expected one of {names}, a part "
                "of one such as stage1/unit1 or head/dense, or a pattern such as stage*."
            )
    masks, arrays = _compute_masks(patterns, params), traverse_util.flatten_dict(params)
    count = sum(round(mask.mean() * arrays[path].size) for path, mask in masks.items())
    if count == variables.count_values(params):
        raise ConfigError(f"train.freeze={','.join(patterns)} leaves no parameter to train.")
    blocks = ", ".join(select_frozen_statistics(patterns, batch_stats)) or "no block"
    return f"Frozen: {count:,} parameters" + (
        f", and BN's statistics in {blocks}" if jax.tree.leaves(batch_stats) else ""
    )
