"""Starts each unit as its shortcut alone (Goyal et al. 2017, §5.1)."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from jax import Array

from resnets.errors import ConfigError
from resnets.models.spec import Unit, ZeroPad


@contextlib.contextmanager
def zero_last_scale(owner: nn.Module, unit: Unit, x: Array) -> Iterator[None]:
    """Zeroes the last scale or kernel that `owner` declares in this context, for its branch of `x`.

    The last BN of a pre-activation branch precedes a ReLU, through which a scale of zero would
    never get a gradient. Such a branch ends in a convolution, so that is zeroed.
    """
    pixel_counts: dict[tuple[str, ...], int] = {}  # Of each layer's output, in order.

    def record(call: Callable[..., Any], arguments: Any, keywords: Any, method: Any) -> Any:
        y = call(*arguments, **keywords)
        if method.method_name == "__call__" and (path := method.module.path[len(owner.path) :]):
            pixel_counts[path] = math.prod(getattr(y, "shape", ())[1:-1])
        return y

    with nn.intercept_methods(record):
        yield
    # A layer on pooled features, such as squeeze-and-excitation's, only gates the branch.
    min_pixels = min(2, -(-x.shape[1] // unit.stride) * -(-x.shape[2] // unit.stride))
    params = traverse_util.flatten_dict(owner.variables.get("params", {}))
    paths = [
        path
        for path in params
        if path[-1] in ("scale", "kernel") and pixel_counts.get(path[:-1], 2) >= min_pixels
    ]
    if not paths or any(re.fullmatch(r"act\d+", path[-1]) for path in list(pixel_counts)[-1:]):
        raise ConfigError(
            "model.zero_init needs model.branch to end in a parameter named scale or kernel, with "
            "no activation after it."
        )
    value = _zero_channels(jnp.asarray(params[paths[-1]]), unit, x.shape[-1])
    ((name, update),) = traverse_util.unflatten_dict({paths[-1]: value}).items()
    owner.put_variable("params", name, update)


def _zero_channels(value: Array, unit: Unit, input_channels: int) -> Array:
    """Skips padded channels: zero on both paths, they would get no gradient through a ReLU."""
    for pad in unit.skip:
        if isinstance(pad, ZeroPad) and value.shape[-1:] == (pad.features,):
            start = (pad.features - input_channels) // 2 if pad.centered else 0
            return value.at[..., start : start + input_channels].set(0)
    return jnp.zeros_like(value)
