"""The GPU `Backend` of `fused_conv`. It multiplies in bfloat16 and accumulates in float32.

A batch of 128 is one image for each of an H100's 132 multiprocessors, so a program owns whole
images and needs no halo. There are no atomics, so the order of every sum is fixed.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from resnets.ops.fused_conv import ConvShape, Operands, Results, Weights
from resnets.ops.gpu import kernels
from resnets.ops.gpu.launch import Launch, launch_kernel
from resnets.ops.gpu.tilings import TILINGS, Tiling
from resnets.ops.moments import merge_parts

DTYPE = jnp.bfloat16
MIN_CHANNELS = 16  # Of a matrix product in Triton.
_MULTIPROCESSORS, _MAX_PROGRAMS, _MAX_BATCH = 132, 264, 2048
# Every program reads all of its group's partial moments. Above this size, XLA merges them first.
_MAX_PARTIAL_VALUES = 8192


def _get_key(shape: ConvShape) -> tuple[int, ...]:
    return shape.height, shape.in_channels, shape.out_channels, shape.size, shape.stride


def supports(shape: ConvShape) -> bool:
    has_tiling = _get_key(shape) in TILINGS and shape.height == shape.width
    program_count = shape.groups * count_parts(shape.batch, shape.groups)
    fits = program_count <= _MAX_PROGRAMS and shape.batch <= _MAX_BATCH
    return has_tiling and fits and shape.padding == shape.size // 2


def count_parts(batch: int, groups: int) -> int:
    parts = batch // groups
    while parts * groups > _MULTIPROCESSORS and parts % 2 == 0:
        parts //= 2
    return parts


def _get_constants(shape: ConvShape, tiling: Tiling, pixels_per_image: int) -> dict[str, int]:
    parts = count_parts(shape.batch, shape.groups)
    images = shape.batch // shape.groups // parts
    block = min(tiling.block, images * pixels_per_image)
    return {
        "HEIGHT": shape.height,
        "WIDTH": shape.width,
        "IN_CHANNELS": shape.in_channels,
        "OUT_CHANNELS": shape.out_channels,
        "SIZE": shape.size,
        "STRIDE": shape.stride,
        "IMAGES": images,
        "PROGRAMS_PER_GROUP": parts,
        "BLOCK": block,
        "TAPS": tiling.taps,
        "STAGES": tiling.stages,
        "SPLITS": min(tiling.splits, block // 16),
    }


def _get_weight_pointers(operands: Operands) -> dict[str, Any]:
    weights, index = operands.get_stack()
    return {
        "gamma_ptr": weights.scale,
        "beta_ptr": weights.bias,
        "weight_ptr": weights.kernel.astype(DTYPE),
        "index_ptr": index,
    }


def _make_moments_type(shape: ConvShape, channels: int) -> ShapeDtypeStruct:
    parts = count_parts(shape.batch, shape.groups)
    return ShapeDtypeStruct((shape.groups, parts, 2, channels), jnp.float32)


def plan_forward(shape: ConvShape, operands: Operands, tiling: Tiling) -> Launch:
    x, x_moments, _, skip, _ = operands
    statistics = None
    if x_moments is not None:
        statistics = ShapeDtypeStruct((shape.groups, 2, shape.in_channels), jnp.float32)
        if x_moments[0].size > _MAX_PARTIAL_VALUES:
            x_moments = jnp.stack(merge_parts(x_moments), 1)[:, None]
    inputs = {"x_ptr": x, "x_moments_ptr": x_moments}
    inputs |= _get_weight_pointers(operands) | {"skip_ptr": skip}
    y_moments = _make_moments_type(shape, shape.out_channels)
    outputs = {
        "y_ptr": ShapeDtypeStruct(shape.output_shape, DTYPE if skip is None else jnp.float32),
        "y_moments_ptr": y_moments,
        "statistics_ptr": statistics,
        "scratch_ptr": ShapeDtypeStruct(x.shape, DTYPE) if shape.size > 1 else None,
    }
    constants = _get_constants(shape, tiling, math.prod(shape.output_shape[1:3]))
    constants["PARTIAL_COUNT"] = 0 if x_moments is None else x_moments.shape[1]
    program_count = math.prod(y_moments.shape[:2])
    return Launch(kernels.forward_kernel, inputs, outputs, program_count, tiling.warps, constants)


@functools.partial(jax.jit, static_argnums=0)
def run_forward(shape: ConvShape, operands: Operands) -> tuple[Array, Array, Array | None]:
    outputs = launch_kernel(plan_forward(shape, operands, TILINGS[_get_key(shape)][0]))
    return outputs["y_ptr"], outputs["y_moments_ptr"], outputs.get("statistics_ptr")


def plan_backward(
    shape: ConvShape,
    operands: Operands,
    y: Array,
    statistics: Array | None,
    cotangents: Results,
    tiling: Tiling,
) -> Launch:
    dy, dy_moments, _, dx_copy = cotangents
    has_moments = dy_moments is not None
    if has_moments and dy_moments[0].size > _MAX_PARTIAL_VALUES:
        dy_moments = dy_moments.sum(1, keepdims=True)
    inputs = {"x_ptr": operands.x, "statistics_ptr": statistics} | _get_weight_pointers(operands)
    inputs |= {"y_ptr": y if has_moments else None, "dy_ptr": dy}
    inputs |= {"dy_moments_ptr": dy_moments, "dx_copy_ptr": dx_copy}
    dx_moments = _make_moments_type(shape, shape.in_channels)
    program_count = math.prod(dx_moments.shape[:2])
    row_count = shape.size**2 * shape.out_channels + 2
    writes_dskip = has_moments and operands.skip is not None
    needs_scratch = shape.size > 1 or shape.stride > 1
    outputs = {
        "dx_ptr": ShapeDtypeStruct(operands.x.shape, operands.x.dtype),
        "dx_moments_ptr": None if statistics is None else dx_moments,
        "dparameters_ptr": ShapeDtypeStruct((program_count, row_count, shape.in_channels), DTYPE),
        "dskip_ptr": ShapeDtypeStruct(y.shape, y.dtype) if writes_dskip else None,
        "scratch_ptr": ShapeDtypeStruct(y.shape, DTYPE) if needs_scratch else None,
    }
    constants = _get_constants(shape, tiling, shape.height * shape.width)
    constants["PARTIAL_COUNT"] = dy_moments.shape[1] if has_moments else 0
    return Launch(kernels.backward_kernel, inputs, outputs, program_count, tiling.warps, constants)


def _sum_weight_gradients(shape: ConvShape, partial_gradients: Array) -> Weights:
    kernel_shape = shape.size, shape.size, shape.in_channels, shape.out_channels
    per_channel = ShapeDtypeStruct((shape.in_channels,), jnp.float32)
    outputs: dict[str, Any] = {"dweight_ptr": ShapeDtypeStruct(kernel_shape, jnp.float32)}
    outputs |= {"dgamma_ptr": per_channel, "dbeta_ptr": per_channel}
    block = 32 if math.prod(kernel_shape) < 8192 else 64 if math.prod(kernel_shape) < 32768 else 128
    constants = {
        "PROGRAM_COUNT": len(partial_gradients),
        "IN_CHANNELS": shape.in_channels,
        "OUT_CHANNELS": shape.out_channels,
        "SIZE": shape.size,
        "BLOCK": block,
    }
    inputs = {"dparameters_ptr": partial_gradients}
    program_count = math.ceil(partial_gradients[0].size / block)
    launch = Launch(kernels.reduce_kernel, inputs, outputs, program_count, 4, constants)
    return Weights(*launch_kernel(launch).values())


@functools.partial(jax.jit, static_argnums=0)
def run_backward(
    shape: ConvShape, operands: Operands, y: Array, statistics: Array | None, cotangents: Results
) -> Operands:
    tiling = TILINGS[_get_key(shape)][1]
    outputs = launch_kernel(plan_backward(shape, operands, y, statistics, cotangents, tiling))
    dweights = _sum_weight_gradients(shape, outputs["dparameters_ptr"])
    if statistics is None:
        dweights = Weights(dweights.kernel)
    dskip = None if operands.skip is None else outputs.get("dskip_ptr", cotangents.y)
    return Operands(outputs["dx_ptr"], outputs.get("dx_moments_ptr"), dweights, dskip)
