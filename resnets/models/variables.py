"""Traverses a network's variables, in which most units are stacked."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from resnets.models.activations import Activation
from resnets.models.spec import Act, Block, NetworkSpec, Norm

Tree = dict[str, Any]


def get_subtree(tree: Tree, path: tuple[str, ...]) -> Tree:
    """Returns {} where a block or layer has no variables."""
    for key in path:
        tree = tree.get(key, {})
    return tree


def map_with_path(function: Callable[[Any, Any], Any], tree: Tree) -> Tree:
    return dict(traverse_util.path_aware_map(function, tree))


def count_values(tree: Tree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def overlay(tree: Tree, replacements: Tree) -> Tree:
    flat = traverse_util.flatten_dict(tree, keep_empty_nodes=True)
    return traverse_util.unflatten_dict(flat | traverse_util.flatten_dict(replacements))


def compute_digest(tensors: dict[str, np.ndarray]) -> str:
    content = hashlib.sha256()
    for name in sorted(tensors):
        content.update(name.encode() + np.asarray(tensors[name], "<f4").tobytes())
    return content.hexdigest()[:16]


def find_shape_mismatch(actual: dict[str, Any], expected: dict[str, Any]) -> str | None:
    """Names a tensor that is missing, extra or misshapen, and counts the others."""
    mismatches = [f"{name} is missing" for name in expected if name not in actual]
    mismatches += [f"{name} is not in the model" for name in actual if name not in expected]
    mismatches += [
        f"{name} has shape {actual[name].shape}, not {expected[name].shape}"
        for name in expected
        if name in actual and actual[name].shape != expected[name].shape
    ]
    if len(mismatches) > 1:
        return f"{mismatches[0]}, and {len(mismatches) - 1:,} more tensors do not fit"
    return mismatches[0] if mismatches else None


def _map_stacks(function: Callable[[Any], Any], tree: Tree) -> Tree:
    return {
        name: {**block, "rest": function(block["rest"])} if "rest" in block else block
        for name, block in tree.items()
    }


def unstack(tree: Tree) -> Tree:
    """Makes each stage's "rest" a list with one tree a unit."""

    def split(stacked: Tree) -> list[Tree]:
        leaves, structure = jax.tree.flatten(stacked)
        return [
            jax.tree.unflatten(structure, unit)
            for unit in zip(*map(jnp.unstack, leaves), strict=True)
        ]

    return _map_stacks(split, tree)


def restack(tree: Tree) -> Tree:
    return _map_stacks(lambda units: jax.tree.map(lambda *a: jnp.stack(a), *units), tree)


def _find_activation_sites(block: Block, params: Tree) -> list[tuple[str, ...]]:
    """Returns the paths of a block's activations that have parameters, `unit.act`'s among them."""
    order = {layer.name: index for index, layer in enumerate(block.layers)}
    names = {layer.name for layer in block.layers if isinstance(layer, Act)}

    def is_site(path: tuple[str, ...], tree: Any = None) -> bool:
        return bool(path) and (path[-1] in names or bool(re.fullmatch(r"act\d+", path[-1])))

    def get_position(path: tuple[str, ...]) -> tuple[int, int]:
        return order.get(path[0], order.get("branch", len(order))), len(path[-1])

    flat = traverse_util.flatten_dict(get_subtree(params, block.path), is_leaf=is_site)
    sites = [path for path in sorted(flat) if is_site(path) and isinstance(flat[path], dict)]
    return [block.path + path for path in sorted(sites, key=get_position) if flat[path]]


def apply_constraints(network: NetworkSpec, params: Tree) -> Tree:
    """Applies the activation's constraint at every site."""
    if not isinstance(network.activation, Activation):
        return params
    flat = traverse_util.flatten_dict(params)
    for block in network.blocks():
        rule = network.activation.constrain
        for path in _find_activation_sites(block, params):
            site = get_subtree(params, path)
            allowed = jax.vmap(rule)(site) if block.stacked else rule(site)
            flat.update({path + k: v for k, v in traverse_util.flatten_dict(allowed).items()})
    return traverse_util.unflatten_dict(flat)


def collect_activation_scalars(network: NetworkSpec, params: Tree) -> dict[str, list[float]]:
    """Returns each learned scalar of the activation, at every site from the input on."""
    scalars: dict[str, list[float]] = {}
    for site in _iterate_activation_sites(network, params):
        for name, value in site.items():
            if np.ndim(value) == 0 and not isinstance(value, dict):
                scalars.setdefault(name, []).append(float(value))
    return scalars


def _iterate_activation_sites(network: NetworkSpec, params: Tree) -> Iterator[Tree]:
    for block in network.blocks():
        paths = _find_activation_sites(block, params)
        sites = jax.device_get([get_subtree(params, path) for path in paths])
        if not block.stacked:
            yield from sites
        elif sites:
            for unit in range(block.stacked):
                yield from jax.tree.map(lambda stack, unit=unit: stack[unit], sites)


def _map_norms(
    function: Callable[[jax.Array], jax.Array], batch_stats: Tree, network: NetworkSpec
) -> Tree:
    """Maps the statistics of the network's BN layers, and none of a user-defined part."""
    sites = {
        (*block.path, layer.name)
        for block in network.blocks()
        for layer in block.layers
        if isinstance(layer, Norm) and network.norm is None
    }
    return map_with_path(lambda path, a: function(a) if path[:-1] in sites else a, batch_stats)


def spread_over_groups(batch_stats: Tree, groups: int, network: NetworkSpec) -> Tree:
    """Gives each BN group separate running statistics, so that no layer needs communication."""
    return _map_norms(lambda a: jnp.repeat(a[..., None, :], groups, -2), batch_stats, network)


def average_over_groups(batch_stats: Tree, network: NetworkSpec) -> Tree:
    return _map_norms(lambda a: a.mean(-2), batch_stats, network)
