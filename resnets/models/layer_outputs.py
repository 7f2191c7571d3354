"""Finds a layer's output and variables by its name, such as stage2/unit3/conv1."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array

from resnets.errors import ConfigError
from resnets.models.context import Context
from resnets.models.instrumentation import Probe
from resnets.models.segments import Segment, split_segments
from resnets.models.spec import Block, Layer, NetworkSpec, Unit
from resnets.models.variables import Tree, get_subtree

type _Path = tuple[str, ...]


class _OutputRecorder(Probe):
    def __init__(self, wrapped: Probe) -> None:
        self.outputs: dict[str, Array] = {}
        self.activation = wrapped.activation  # type: ignore[method-assign]

    def output(self, layer: Layer, y: Array) -> Array:
        self.outputs[layer.name] = y
        return y


def compute_layer_outputs(
    variables: Tree, x: Array, names: Sequence[str], context: Context
) -> dict[str, Array]:
    """Returns the output of each named unit or layer, in one pass that ends at the last of them."""
    segments, key = split_segments(context.network), jax.random.key(0)
    requests: dict[tuple[int, int], dict[str, str]] = {}
    for name in names:
        index, offset, layer = _locate_layer(context.network, segments, name)
        requests.setdefault((index, offset), {})[name] = layer

    outputs = {}
    for index, segment in enumerate(segments):
        weights, start = segment.select_variables(variables), 0
        for offset in sorted(offset for i, offset in requests if i == index):
            if start < offset:
                x = segment.run(weights, x, context, key, start, offset)
            recorder, start = _OutputRecorder(context.probe), offset + 1
            unit, recording = segment.unit(weights, offset), replace(context, probe=recorder)
            x = segment.apply(unit, x, segment.first_index + offset, recording, key)
            for name, layer in requests.pop((index, offset)).items():
                if layer and layer not in recorder.outputs:
                    prefix = name.removesuffix(layer)
                    raise _make_name_error(name, [prefix + known for known in recorder.outputs])
                outputs[name] = recorder.outputs[layer] if layer else x
        if not requests:
            break
        if start < segment.length:
            x = segment.run(weights, x, context, key, start, segment.length)
    return {name: outputs[name] for name in names}


def split_layer_variables(network: NetworkSpec, variables: Tree) -> Tree:
    """Returns each layer's parameters and statistics, without the axis of the stacked units."""
    tensors = traverse_util.flatten_dict(variables)
    locations = _locate_variables(network, variables).items()
    return traverse_util.unflatten_dict({key: tensors[path][i] for key, (path, i) in locations})


def replace_layer_variables(
    network: NetworkSpec, variables: Tree, replacements: Mapping[str, Any]
) -> Tree:
    """Returns `variables` with `replacements`, which is part of `split_layer_variables`' tree."""
    locations = _locate_variables(network, variables)
    tensors = traverse_util.flatten_dict(jax.tree.map(jnp.asarray, variables), True)
    for key, value in traverse_util.flatten_dict(replacements).items():
        if key not in locations:
            unit = key[0].rpartition("/")[0]
            nearest = [k for k in locations if k[0] == key[0]]
            nearest = nearest or [k for k in locations if k[0].rpartition("/")[0] == unit]
            choices = ", ".join(map("/".join, nearest)) or "those in layer_variables"
            raise ConfigError(f"Unknown variable {'/'.join(key)}; expected one of {choices}.")
        path, index = locations[key]
        if (shape := np.shape(value)) != (expected := tensors[path][index].shape):
            raise ConfigError(f"{'/'.join(key)} has shape {shape}; expected {expected}.")
        tensors[path] = tensors[path].at[index].set(jnp.asarray(value))
    return traverse_util.unflatten_dict(tensors)


def _locate_variables(network: NetworkSpec, variables: Tree) -> dict[_Path, tuple[_Path, Any]]:
    """Maps a layer's name and the keys below it to a path in `variables` and an array index."""
    locations = {}
    for block in network.blocks():
        order = {layer.name: index for index, layer in enumerate(block.layers)}
        paths = [
            (collection, *block.path, *keys)
            for collection, tree in variables.items()
            for keys in traverse_util.flatten_dict(get_subtree(tree, block.path))
        ]
        depth = 1 + len(block.path)
        paths.sort(key=lambda path: order.get(path[depth], len(order)))
        for offset, unit_name in enumerate(_list_unit_names(block)):
            prefix = f"{unit_name}/" if network.stages else ""
            for path in paths:
                key = prefix + path[depth], *path[depth + 1 :]
                locations[key] = path, offset if block.stacked else ...
    return locations


def _list_unit_names(block: Block) -> list[str]:
    if not isinstance(block.body, Unit):
        return [block.path[0]]
    return [f"{block.path[0]}/unit{number}" for number in block.unit_numbers]


def _locate_layer(network: NetworkSpec, segments: list[Segment], name: str) -> tuple[int, int, str]:
    """Returns the segment's index, the unit's index in it, and the layer, or "" for the unit."""
    if not network.stages:
        layers = {layer.name: i for i, s in enumerate(segments) for layer in s.block.layers}
        if name != "head" and name not in layers:
            raise _make_name_error(name, [*layers, "head"])
        return (layers[name], 0, name) if name in layers else (len(segments) - 1, 0, "")
    for index, segment in enumerate(segments):
        for offset, unit_name in enumerate(_list_unit_names(segment.block)):
            if f"{name}/".startswith(prefix := f"{unit_name}/"):
                return index, offset, name[len(prefix) :]
    units = (f"{s.name}/unit1 to {s.name}/unit{1 + s.repeats}" for s in network.stages)
    raise _make_name_error(name, ["stem", *units, "head", "or a layer such as stage1/unit1/conv1"])


def _make_name_error(name: str, choices: Sequence[str]) -> ConfigError:
    return ConfigError(f"Unknown layer {name!r}; expected one of {', '.join(choices)}.")
