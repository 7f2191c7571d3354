"""A network as immutable data. `Network` runs it; everything else that needs its shape walks it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flax import linen as nn
    from jax.nn.initializers import Initializer

Shape = tuple[int, int, int]  # height, width, channels


@dataclass(frozen=True)
class Conv:
    name: str
    features: int
    size: int
    stride: int = 1
    padding: int = 0
    initial_bias: float = 0.0  # Where the conventions give it a bias.
    groups: int = 1
    kernel_init: Initializer | None = None  # In place of the conventions' initialiser.


@dataclass(frozen=True)
class Norm:
    name: str


@dataclass(frozen=True)
class Act:
    name: str


@dataclass(frozen=True)
class Dropout:
    name: str
    rate: float


@dataclass(frozen=True)
class MaxPool:
    """Unpadded, it rounds the output size up, as Caffe does; padded, down, as Torch does."""

    name: str
    size: int
    stride: int
    padding: int = 0


@dataclass(frozen=True)
class ZeroPad:
    """Option A (He et al. 2016a, §3.3): keep every `stride`-th pixel and add zero channels."""

    name: str
    features: int
    stride: int
    centered: bool = False


@dataclass(frozen=True)
class GlobalPool:
    name: str


@dataclass(frozen=True)
class Dense:
    name: str
    features: int


@dataclass(frozen=True)
class CustomBranch:
    """The site of `NetworkSpec.branch`, whose layers are known only by tracing it."""

    name: str
    features: int
    stride: int


Layer = Conv | Norm | Act | Dropout | MaxPool | ZeroPad | GlobalPool | Dense | CustomBranch
Layers = tuple[Layer, ...]


@dataclass(frozen=True)
class Unit:
    """With z = shared(x): x ← after(join(skip(z), branch(z))) (He et al. 2016b, Eq. 1 and 2)."""

    shared: Layers
    branch: Layers
    skip: Layers
    after: Layers
    stride: int
    features: int

    @property
    def layers(self) -> Layers:
        return self.shared + self.branch + self.skip + self.after


@dataclass(frozen=True)
class Stage:
    """A first unit, which may change the shape, then `repeats` identical ones."""

    name: str
    first: Unit
    rest: Unit
    repeats: int


@dataclass(frozen=True)
class Conventions:
    """What Torch and Caffe do differently to the same layers."""

    init: str | Initializer | None = "torch"  # None if a stored run's function is unavailable.
    conv_bias: bool = False
    bn_average: str = "torch"


@dataclass(frozen=True)
class Block:
    """The stem, a unit or the head, and the path of its variables."""

    path: tuple[str, ...]
    body: Layers | Unit
    stacked: int = 0  # The length of the variables' leading axis, if they have one.

    @property
    def layers(self) -> Layers:
        return self.body.layers if isinstance(self.body, Unit) else self.body

    @property
    def unit_numbers(self) -> range:
        """The numbers of a block's units within their stage, from 1."""
        return range(2, 2 + self.stacked) if self.stacked else range(1, 2)


@dataclass(frozen=True)
class NetworkSpec:
    """Each `Norm` is BN if `norm` is None. Without `has_norm`, the layers include no `Norm`."""

    title: str
    input_shape: Shape
    stem: Layers
    stages: tuple[Stage, ...]
    head: Layers
    activation: nn.Module
    shortcut: nn.Module | None = None
    bn_groups: int = 1
    conventions: Conventions = Conventions()
    branch: nn.Module | None = None
    norm: nn.Module | None = None
    has_norm: bool = True
    zero_init: bool = False

    def without_parts(self) -> NetworkSpec:
        """Returns a hashable copy, which lacks everything that a user may have defined."""
        modules: dict[str, Any] = dict.fromkeys(("activation", "shortcut", "branch", "norm"))
        return replace(self, conventions=replace(self.conventions, init="torch"), **modules)

    @property
    def unit_count(self) -> int:
        return sum(1 + stage.repeats for stage in self.stages)

    def blocks(self) -> Iterator[Block]:
        """Yields the blocks from the input to the logits."""
        yield Block(("stem",), self.stem)
        for stage in self.stages:
            yield Block((stage.name, "first"), stage.first)
            if stage.repeats:
                yield Block((stage.name, "rest"), stage.rest, stage.repeats)
        yield Block(("head",), self.head)

    def shapes(self) -> Iterator[tuple[Block, dict[str, Shape], Shape]]:
        """Yields each block, its layers' output shapes by name, and its output shape."""
        shape = self.input_shape
        for block in self.blocks():
            shapes: dict[str, Shape] = {}
            if isinstance(unit := block.body, Unit):
                _propagate_shape(unit.skip, shape, shapes)
                shape = _propagate_shape(unit.shared + unit.branch + unit.after, shape, shapes)
            else:
                shape = _propagate_shape(unit, shape, shapes)
            yield block, shapes, shape


def _propagate_shape(layers: Layers, shape: Shape, shapes: dict[str, Shape]) -> Shape:
    for layer in layers:
        shape = shapes[layer.name] = compute_output_shape(layer, shape)
    return shape


def compute_output_shape(layer: Layer, shape: Shape) -> Shape:
    height, width, channels = shape
    match layer:
        case Conv(_, channels, size, stride, padding):
            slack = 2 * padding - size
        case MaxPool(_, size, stride, padding):
            slack = (2 * padding or stride - 1) - size
        case ZeroPad(_, channels, stride) | CustomBranch(_, channels, stride):
            slack = -1
        case GlobalPool():
            return 1, 1, channels
        case Dense(_, features):
            return 1, 1, features
        case _:
            return shape
    return (height + slack) // stride + 1, (width + slack) // stride + 1, channels


def scale_width(channels: int, multiplier: float) -> int:
    return max(1, round(channels * multiplier))
