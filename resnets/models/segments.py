"""Runs a network segment by segment, for analyses that need the values between units."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from resnets.models.context import Context
from resnets.models.network import ResidualUnit, Sequence
from resnets.models.spec import Block, Conv, MaxPool, NetworkSpec, Unit
from resnets.models.variables import Tree, get_subtree


@dataclass(frozen=True)
class Segment:
    """The stem, the head, a unit or a stack of units. The first two belong to no `stage`."""

    block: Block
    stage: int | None = None
    first_index: int = 0

    @property
    def length(self) -> int:
        return self.block.stacked or 1

    def select_variables(self, variables: Tree) -> Tree:
        return {name: get_subtree(tree, self.block.path) for name, tree in variables.items()}

    def apply(self, weights: Tree, x: Array, index: Any, context: Context, key: Array) -> Array:
        """Applies one unit, given its unstacked variables and its index in the network."""
        options: dict[str, Any] = {
            "rngs": {"dropout": jax.random.fold_in(key, index)},
            "mutable": ["batch_stats"],  # And dropped: a custom BN requires it in training.
        }
        if isinstance(body := self.block.body, Unit):
            y = ResidualUnit(body, context).apply(weights, x, jnp.asarray(index), **options)[0][0]
        else:
            y = Sequence(body, context).apply(weights, x, **options)[0]
        return y

    def unit(self, weights: Tree, offset: Any) -> Tree:
        return jax.tree.map(lambda stack: stack[offset], weights) if self.block.stacked else weights

    def run(
        self, weights: Tree, x: Array, context: Context, key: Array, start: Any, stop: Any
    ) -> Array:
        """Runs a stack's units from `start` to before `stop`. Any other segment runs whole."""

        def step(offset: Any, x: Array) -> Array:
            return self.apply(
                self.unit(weights, offset), x, self.first_index + offset, context, key
            )

        return lax.fori_loop(start, stop, step, x) if self.block.stacked else step(0, x)

    def scan(
        self, step: Callable[[Any, Any], Any], carry: Any, weights: Tree, extra: Any, reverse: bool
    ) -> Any:
        """Scans `step` over (a unit's variables, its index, its slice of `extra`)."""
        if self.block.stacked:
            indices = self.first_index + jnp.arange(self.length)
            return lax.scan(step, carry, (weights, indices, extra), reverse=reverse)
        carry, outputs = step(
            carry, (weights, self.first_index, jax.tree.map(lambda a: a[0], extra))
        )
        return carry, jax.tree.map(lambda a: a[None], outputs)


def split_segments(network: NetworkSpec) -> list[Segment]:
    """In a network without residual units, each convolution and what follows it counts as one."""
    stem, *units, head = network.blocks()
    if network.stages:
        stages = {stage.name: number for number, stage in enumerate(network.stages, start=1)}
        numbers = [stages[block.path[0]] for block in units]
    else:
        starts = [n for n, layer in enumerate(stem.layers) if isinstance(layer, Conv)]
        cuts = itertools.pairwise([0, *starts, len(stem.layers)])
        stem, *units = (Block(stem.path, stem.layers[start:stop]) for start, stop in cuts)
        numbers = list(itertools.accumulate(map(_is_downsampling, units), initial=1))
    indices = list(itertools.accumulate((block.stacked or 1 for block in units), initial=0))
    inner = map(Segment, units, numbers, indices)
    # The stem and the head get distinct indices, and so distinct dropout masks.
    return [Segment(stem, None, indices[-1]), *inner, Segment(head, None, indices[-1] + 1)]


def list_unit_stages(network: NetworkSpec) -> list[int]:
    return [s.stage for s in split_segments(network) if s.stage for _ in range(s.length)]


def _is_downsampling(block: Block) -> bool:
    return any(isinstance(layer, Conv | MaxPool) and layer.stride > 1 for layer in block.layers)
