"""Makes Flax's layers in a user's branch follow the speed settings and the BN groups."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from jax import Array, lax

from resnets.models import norms
from resnets.models.context import Context
from resnets.models.layers import convolve


def adapt_flax_layers(context: Context) -> Any:
    """Returns a context manager in which `nn.Conv`, `nn.BatchNorm` and `nn.Dropout` are adapted."""

    def intercept(call: Callable[..., Any], arguments: Any, keywords: Any, method: Any) -> Any:
        module = method.module
        if method.method_name != "__call__" or module.is_initializing():
            return call(*arguments, **keywords)
        if isinstance(module, nn.Conv):
            # A CPU runs the gradient of XLA's convolution some 60 times slower inside a loop.
            if module.conv_general_dilated is None and jax.default_backend() == "cpu":
                function = functools.partial(_convolve_like_lax, context)
                object.__setattr__(module, "conv_general_dilated", function)
        elif type(module) is nn.BatchNorm and not norms.is_within_group.get():
            return _apply_batch_norm(context, module, call, *arguments, **keywords)
        elif type(module) is nn.Dropout and context.micro_batch:
            return _apply_dropout(context, module, call, *arguments, **keywords)
        return call(*arguments, **keywords)

    return nn.intercept_methods(intercept)


def _convolve_like_lax(
    context: Context, x: Array, kernel: Array, strides: Any, padding: Any, **options: Any
) -> Array:
    if x.ndim != 4 or len(set(strides)) > 1 or set(options["lhs_dilation"]) != {1}:
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)
    # Zeros turn a dilated or rectangular kernel into a dense square one.
    zero, unpadded = kernel.dtype.type(0), [(0, 0, 0)] * 2
    kernel = lax.pad(
        kernel, zero, [(0, 0, rate - 1) for rate in options["rhs_dilation"]] + unpadded
    )
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    missing = [max(kernel.shape[:2]) - side for side in kernel.shape[:2]]
    kernel = lax.pad(kernel, zero, [(0, count, 0) for count in missing] + unpadded)
    edges = [(low, high + count, 0) for (low, high), count in zip(padding, missing, strict=True)]
    x = lax.pad(x, zero, [(0, 0, 0), *edges, (0, 0, 0)])
    return convolve(x, kernel, strides[0], 0, context.execution.fast)


def _apply_batch_norm(
    context: Context,
    module: nn.BatchNorm,
    call: Callable[..., Array],
    x: Array,
    use_running_average: bool | None = None,
    **keywords: Any,
) -> Array:
    attribute = module.use_running_average
    is_running = nn.merge_param("use_running_average", attribute, use_running_average)
    if context.batch_statistics != context.train:  # Frozen, or tested on the batch's statistics.
        is_running = not context.batch_statistics
    object.__setattr__(module, "use_running_average", None)
    try:
        if is_running:
            return call(x, True, **keywords)
        keywords["use_running_average"] = False
        return norms.apply_per_group(module, x, context.bn_groups, **keywords)
    finally:
        object.__setattr__(module, "use_running_average", attribute)


def _apply_dropout(
    context: Context,
    module: nn.Dropout,
    call: Callable[..., Array],
    inputs: Array,
    *arguments: Any,
    **keywords: Any,
) -> Array:
    if not module.has_rng(module.rng_collection):  # `branches` is looking for other random values.
        return inputs
    return context.apply_stochastic(lambda x: call(x, *arguments, **keywords), inputs)
