"""The CPU `Backend` of `fused_conv`, in float32."""

import functools
import math
import os
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from resnets.ops.cpu import backward, forward
from resnets.ops.cpu.compiler import Target, register_kernel
from resnets.ops.cpu.handler import Kernel
from resnets.ops.cpu.plan import Plan
from resnets.ops.fused_conv import ConvShape, Operands, Results, Weights

_MAX_GROUPS, _MAX_KERNEL_SIDE = 64, 7
# Below this, compiling a kernel takes longer than a short run gains from it.
MIN_MULTIPLY_ADDS = 2**23


@dataclass(frozen=True)
class CpuBackend:
    """`cpu_count` is the machine's, not the process's, so that affinity changes no result."""

    target: Target
    cpu_count: int = field(default_factory=lambda: os.cpu_count() or 1)
    min_multiply_adds: int = MIN_MULTIPLY_ADDS
    DTYPE = jnp.float32

    @property
    def MIN_CHANNELS(self) -> int:
        return self.target.lanes

    def supports(self, shape: ConvShape) -> bool:
        multiply_adds = math.prod(shape.output_shape) * shape.size**2 * shape.in_channels
        return (
            shape.in_channels % self.target.lanes == shape.out_channels % self.target.lanes == 0
            and shape.size <= _MAX_KERNEL_SIDE
            and shape.groups <= _MAX_GROUPS
            and multiply_adds >= self.min_multiply_adds
        )

    def count_parts(self, batch: int, groups: int) -> int:
        return 1

    def _call_kernel(
        self,
        emitter: Any,
        shape: ConvShape,
        inputs: dict[str, Any],
        output_shapes: dict[str, Any],
        aliases: dict[str, str],
    ) -> dict[str, Array]:
        """Leaves out the inputs and outputs that are None. An alias is written in place."""
        plan = Plan(shape, self.target, self.cpu_count)
        inputs = {name: array for name, array in inputs.items() if array is not None}
        output_shapes |= {"scratch": (plan.chunk_count, plan.scratch_size)}
        outputs = {n: ShapeDtypeStruct(s, jnp.float32) for n, s in output_shapes.items() if s}
        run_chunk, finish = (
            functools.partial(f, plan) for f in (emitter.run_chunk, emitter.finish)
        )
        kernel = Kernel(run_chunk, finish, plan.chunk_count, tuple(inputs), tuple(outputs))
        name = register_kernel(kernel, self.target, (shape, plan.chunk_count))
        indices = {
            kernel.inputs.index(source): kernel.outputs.index(destination)
            for source, destination in aliases.items()
            if source in inputs and destination in outputs
        }
        call = jax.ffi.ffi_call(name, list(outputs.values()), input_output_aliases=indices)
        return dict(zip(outputs, call(*inputs.values()), strict=True))

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def run_forward(self, shape: ConvShape, operands: Operands) -> tuple[Array, Array, Any]:
        inputs = _name_inputs(operands) | {"skip": operands.skip}
        shapes = {"y": shape.output_shape, "y_moments": (shape.groups, 1, 2, shape.out_channels)}
        outputs = self._call_kernel(forward, shape, inputs, shapes, {})
        statistics = None if operands.x_moments is None else operands.x_moments[:, 0]
        return outputs["y"], outputs["y_moments"], statistics

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def run_backward(
        self, shape: ConvShape, operands: Operands, y: Array, statistics: Any, cotangents: Results
    ) -> Operands:
        dy, dy_moments, _, dx_copy = cotangents
        inputs = _name_inputs(operands) | {"y": None if dy_moments is None else y}
        inputs |= {"dy": dy, "dy_moments": dy_moments, "dx_copy": dx_copy}
        differentiated = {
            "x": operands.x,
            "x_moments": operands.x_moments,
            **operands.weights._asdict(),
        }
        shapes = {
            f"d{name}": array.shape for name, array in differentiated.items() if array is not None
        }
        if operands.skip is not None and dy_moments is not None:
            shapes["dskip"] = y.shape
        outputs = self._call_kernel(
            backward, shape, inputs, shapes, {"dx_copy": "dx", "dy": "dskip"}
        )
        dweights = Weights(outputs["dkernel"], outputs.get("dscale"), outputs.get("dbias"))
        dskip = None if operands.skip is None else outputs.get("dskip", dy)
        return Operands(outputs["dx"], outputs.get("dx_moments"), dweights, dskip)


def _name_inputs(operands: Operands) -> dict[str, Any]:
    weights, index = operands.get_stack()
    return {"x": operands.x, "x_moments": operands.x_moments, **weights._asdict(), "index": index}
