"""Gathers the scalars that a user's modules record with `self.sow("metrics", name, value)`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from resnets.models.network import Network
from resnets.models.spec import NetworkSpec
from resnets.models.variables import Tree, get_subtree
from resnets.runs.metric_writer import check_scalar_name


def collect_sown_metrics(network: NetworkSpec, sown: Tree) -> dict[str, Array]:
    """Returns, by name, the value at each site from the input on. An array gives its mean."""
    sites: dict[str, list[Array]] = {}
    for block in network.blocks():
        means: dict[str, list[Array]] = {}
        for path, values in traverse_util.flatten_dict(get_subtree(sown, block.path)).items():
            for value in jax.tree.leaves(values):
                by_unit = jnp.asarray(value, jnp.float32).reshape(block.stacked or 1, -1)
                means.setdefault(path[-1], []).append(by_unit.mean(1))
        for name, columns in means.items():
            sites.setdefault(name, []).append(jnp.stack(columns, 1).ravel())
    return {name: jnp.concatenate(values) for name, values in sites.items()}


def trace_sown_metrics(network: NetworkSpec, variables: Tree, batch_size: int) -> dict[str, Any]:
    """Returns the shapes that `collect_sown_metrics` gives in a training step."""

    def run_forward_pass() -> dict[str, Array]:
        key, images = jax.random.key(0), jnp.zeros((batch_size, *network.input_shape), jnp.float32)
        _, updated = Network(network).apply(
            variables,
            images,
            train=True,
            rngs={"dropout": key},
            mutable=["batch_stats", "metrics"],
        )
        return collect_sown_metrics(network, updated.get("metrics", {}))

    shapes = jax.eval_shape(run_forward_pass)
    for name in shapes:
        check_scalar_name('self.sow("metrics", ...)', name)
    return shapes
