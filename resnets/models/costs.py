"""Counts a network's layers, parameters and multiply-adds, without making its weights."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from resnets.models import variables
from resnets.models.context import Context, Execution
from resnets.models.spec import Unit

if TYPE_CHECKING:
    from resnets.models.network import Network

_PRODUCTS = "dot_general", "conv_general_dilated"


def count_costs(model: Network) -> dict[str, Any]:
    """Layers are counted as the papers do: weight layers on the longest path.

    Multiply-adds are those of every convolution and matrix product traced for one test image.
    """
    from resnets.models.segments import Segment  # It imports `network`, which imports this module.

    network = model.description
    abstract_variables = model.compute_variable_shapes()
    context = Context(network, Execution(), train=False, batch_statistics=False)
    x = jax.ShapeDtypeStruct((1, *network.input_shape), jnp.float32)
    blocks: list[dict[str, Any]] = []
    for block, _, output_shape in network.shapes():
        segment = Segment(block)

        def apply_block(block_variables: Any, x: Any, segment: Segment = segment) -> Any:
            unit_variables = segment.unit(block_variables, 0)
            return segment.apply(unit_variables, x, 0, context, jax.random.key(0))

        block_variables = segment.select_variables(abstract_variables)
        traced, x = jax.make_jaxpr(apply_block, return_shape=True)(block_variables, x)
        min_pixels = min(2, math.prod(output_shape[:2]))
        blocks.append(
            {
                "name": "/".join(block.path),
                "units": segment.length if isinstance(block.body, Unit) else 0,
                "layers": segment.length * _count_layers(traced.jaxpr, min_pixels),
                "output": list(output_shape),
                "parameters": variables.count_values(block_variables["params"]),
                "multiply_adds": segment.length * _count_multiply_adds(traced.jaxpr),
            }
        )
    totals = {key: sum(b[key] for b in blocks) for key in ("layers", "parameters", "multiply_adds")}
    return {"model": model.description.title, **totals, "blocks": blocks}


def _count_layers(jaxpr: Jaxpr, min_pixels: int) -> int:
    """Returns the most convolutions and matrix products on any path to an output.

    One with fewer than `min_pixels` outputs per channel, as in squeeze-and-excitation, is omitted.
    """
    depths: dict[Any, int] = {}

    def get_depth(atoms: Any) -> int:
        return max((depths.get(atom, 0) for atom in atoms if isinstance(atom, Var)), default=0)

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        inner = max((_count_layers(j, min_pixels) for j in jaxprs_in_params(params)), default=0)
        if name in _PRODUCTS:
            output: Any = equation.outvars[0].aval
            inner = int(math.prod(output.shape[:-1]) >= min_pixels)
        depth = get_depth(equation.invars) + inner * (params["length"] if name == "scan" else 1)
        depths |= dict.fromkeys(equation.outvars, depth)
    return get_depth(jaxpr.outvars)


def _count_multiply_adds(jaxpr: Jaxpr) -> int:
    return sum(map(_count_equation_multiply_adds, jaxpr.eqns))


def _count_equation_multiply_adds(equation: JaxprEqn) -> int:
    """A `cond` counts its costliest branch. A `while` has no static length, and counts once."""
    name, params = equation.primitive.name, equation.params
    if name in _PRODUCTS:
        operands: list[Any] = [*equation.invars, *equation.outvars]
        _, kernel, output = (operand.aval for operand in operands)
        if name == "dot_general":
            (_, contracted_axes), _ = params["dimension_numbers"]
            return output.size * math.prod(kernel.shape[axis] for axis in contracted_axes)
        fan_in = math.prod(kernel.shape[axis] for axis in params["dimension_numbers"].rhs_spec[1:])
        # The zeros that a transposed convolution inserts into its input are not counted.
        return output.size * fan_in // math.prod(params["lhs_dilation"])
    counts = [_count_multiply_adds(jaxpr) for jaxpr in jaxprs_in_params(params)]
    if name == "cond":
        return max(counts)
    return sum(counts) * (params["length"] if name == "scan" else 1)


def format_costs(counted: dict[str, Any]) -> str:
    row = "{:14}{:>6}{:>8}{:>14}{:>14}{:>17}".format
    lines = [
        counted["model"],
        "",
        row("", "units", "layers", "output", "parameters", "multiply-adds"),
    ]
    for block in [*counted["blocks"], {**counted, "name": "total"}]:
        units, output = block.get("units") or "", "×".join(map(str, block.get("output", "")))
        counts = f"{block['parameters']:,}", f"{block['multiply_adds']:,}"
        lines.append(row(block["name"], units, block["layers"], output, *counts))
    return "\n".join(lines)
