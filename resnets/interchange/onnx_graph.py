"""Translates a JAX function of a batch to an ONNX graph, one jaxpr equation at a time.

Working from the jaxpr covers user-defined parts as well as the shipped ones. An equation that
depends only on the weights is evaluated here, and a `scan` over stacked units is unrolled.
"""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import Literal
from onnx import helper, numpy_helper

from resnets.errors import ConfigError

type Value = str | np.ndarray  # The name of a node's output, or a constant.

OPSET = 18
# The batch size of the trace. It is a prime above any feature or class count, so its multiples are
# the batch axes. A symbolic size would fail in any code that calls `len(x)`.
_BATCH = 1_000_003
_ELEMENTWISE = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "pow", "max", "min", "neg")},
    **{name: name.title() for name in ("abs", "sign", "floor", "ceil", "sqrt", "exp", "log")},
    **{name: name.title() for name in ("sin", "cos", "tanh", "erf", "and", "or", "not")},
    **{"logistic": "Sigmoid", "eq": "Equal", "gt": "Greater", "lt": "Less"},
    **{"ge": "GreaterOrEqual", "le": "LessOrEqual"},
}
_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}
# The parameter that holds each call primitive's body.
_CALLS = dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr")
_CALLS |= dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")


def build_graph(
    function: Callable[[Any, jax.Array], Any], variables: Any, image_shape: Sequence[int], name: str
) -> onnx.GraphProto:
    """Returns `logits = function(variables, images)`, for uint8 images and any batch size."""
    images = jax.ShapeDtypeStruct((_BATCH, *image_shape), np.uint8)
    traced = jax.make_jaxpr(function)(variables, images)
    builder, constants = _GraphBuilder(), map(np.asarray, jax.tree.leaves(variables))
    (logits,) = builder.translate_jaxpr(traced, [*constants, "images"], "")
    builder.add_node("Identity", logits)
    builder.nodes[-1].output[0] = "logits"

    def describe_tensor(name: str, array: Any) -> onnx.ValueInfoProto:
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, dtype, ["batch", *array.shape[1:]])

    ends = [describe_tensor("images", images)], [describe_tensor("logits", traced.out_avals[0])]
    return helper.make_graph(builder.nodes, name, *ends, builder.initializers)


def _has_batch_axis(shape: Sequence[int]) -> bool:
    return any(size and size % _BATCH == 0 for size in shape)


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def add_node(self, operator: str, *inputs: Value | Sequence[int], **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return output

    def _add_constant(self, value: np.ndarray | Sequence[int]) -> str:
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        name = f"constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def translate_jaxpr(self, jaxpr: Any, inputs: Sequence[Value], scope: str) -> list[Value]:
        """`scope` is the path of the Flax module that is running."""
        constants = [np.asarray(constant) for constant in getattr(jaxpr, "consts", ())]
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read_value(var: Any) -> Value:
            aval = var.aval
            return np.asarray(var.val, aval.dtype) if isinstance(var, Literal) else values[var]

        for equation in jaxpr.eqns:
            path = f"{scope}/{equation.source_info.name_stack}".strip("/")
            outputs = self._translate_equation(equation, [*map(read_value, equation.invars)], path)
            values.update(zip(equation.outvars, outputs, strict=True))
        return [*map(read_value, jaxpr.outvars)]

    def _translate_equation(self, equation: Any, inputs: list[Any], scope: str) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        shapes = [var.aval.shape for var in equation.outvars]
        if name in _CALLS:
            return self.translate_jaxpr(params[_CALLS[name]], inputs, scope)
        if name == "scan" and not _has_batch_axis([params["length"]]):
            return self._unroll_scan(equation, inputs, scope)
        if name == "platform_index":  # None stands for the default platform.
            return [np.asarray(params["platforms"].index(None), np.int32)]
        if name == "cond" and not isinstance(inputs[0], str):
            return self.translate_jaxpr(params["branches"][int(inputs[0])], inputs[1:], scope)
        if not any(isinstance(x, str) for x in inputs) and not any(map(_has_batch_axis, shapes)):
            result = equation.primitive.bind(*inputs, **params)
            return [np.asarray(array) for array in jax.tree.leaves(result)]
        prefix = f"Cannot export {scope or 'the network'} to ONNX: its JAX primitive {name!r}"
        if not all(map(_has_batch_axis, shapes)):
            raise ConfigError(f"{prefix} combines the examples of a batch.")
        if not inputs or (result := self._translate_primitive(equation, *inputs)) is None:
            raise ConfigError(f"{prefix} is not supported, or not with these arguments.")
        return result if isinstance(result, list) else [result]

    def _unroll_scan(self, equation: Any, inputs: list[Any], scope: str) -> list[Value]:
        params, body = equation.params, equation.params["jaxpr"]

        def count_unstacked(outer_vars: Any, body_avals: Any) -> int:
            return sum(v.aval.ndim == a.ndim for v, a in zip(outer_vars, body_avals, strict=True))

        # The inputs are constants, the carry and stacks. JAX's parameters for the counts vary.
        end = count_unstacked(equation.invars, body.in_avals)
        start = end - count_unstacked(equation.outvars, body.out_avals)
        carry, rows, order = inputs[start:end], [], -1 if params["reverse"] else 1
        for index in range(params["length"])[::order]:
            slices = [
                self.add_node("Gather", x, np.array(index)) if isinstance(x, str) else x[index, ...]
                for x in inputs[end:]
            ]
            outputs = self.translate_jaxpr(body, inputs[:start] + carry + slices, scope)
            carry = outputs[: len(carry)]
            rows.append(outputs[len(carry) :])
        return carry + [self._stack(column, 0) for column in zip(*rows[::order], strict=True)]

    def _translate_primitive(self, equation: Any, *inputs: Value) -> Value | list[Value] | None:
        name, params, add, x = equation.primitive.name, equation.params, self.add_node, inputs[0]
        operand, output = equation.invars[0].aval, equation.outvars[0].aval
        one = np.ones((), output.dtype)
        match name:
            case "max" if not isinstance(inputs[1], str) and inputs[1].tolist() == 0:
                return add("Relu", x)
            case "sub" if not isinstance(inputs[1], str):  # Runtimes fold Add into a convolution.
                return add("Add", x, np.asarray(-inputs[1]))
            case _ if name in _ELEMENTWISE:
                return add(_ELEMENTWISE[name], *inputs)
            case _ if name in _REDUCTIONS:
                return add(_REDUCTIONS[name], x, params["axes"], keepdims=0, noop_with_empty_axes=1)
            case "stop_gradient" | "copy" | "name" | "sharding_constraint":
                return x
            case "ne":
                return add("Not", add("Equal", *inputs))
            case "square":
                return add("Mul", x, x)
            case "integer_pow":
                return add("Pow", x, np.asarray(params["y"], output.dtype))
            case "rsqrt":
                return add("Reciprocal", add("Sqrt", x))
            case "log1p":
                return add("Log", add("Add", x, one))
            case "expm1":
                return add("Sub", add("Exp", x), one)
            case "erfc":
                return add("Sub", one, add("Erf", x))
            case "select_n" if operand.dtype == bool:
                return add("Where", x, inputs[2], inputs[1])
            case "convert_element_type":
                return add("Cast", x, to=helper.np_dtype_to_tensor_dtype(output.dtype))
            case "reshape" if params["dimensions"] is None:
                return self._reshape(x, output.shape)
            case "squeeze":
                return add("Squeeze", x, params["dimensions"])
            case "transpose":
                return self._transpose(x, params["permutation"])
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"], operand.shape, strict=True))
                shape = tuple(sizes.get(axis, 1) for axis in range(output.ndim))
                x = self._reshape(x, shape)
                return (
                    x if shape == output.shape else add("Expand", x, self._get_sizes(output.shape))
                )
            case "tile":
                return add("Tile", x, self._get_sizes(params["reps"]))
            case "concatenate":
                return add("Concat", *inputs, axis=params["dimension"])
            case "stack":
                return self._stack(inputs, params["axis"])
            case "split":
                ends, axes = np.cumsum(params["sizes"]), [params["axis"]]
                bounds = zip(ends - params["sizes"], ends, strict=True)
                return [self._slice(x, [start], [end], axes, [1]) for start, end in bounds]
            case "slice":
                strides = params["strides"] or [1] * output.ndim
                rows = params["start_indices"], params["limit_indices"], range(output.ndim), strides
                axes = np.not_equal(operand.shape, output.shape)
                return self._slice(x, *np.array(rows)[:, axes]) if axes.any() else x
            case "pad" if not any(interior for *_, interior in params["padding_config"]):
                pads = np.array(params["padding_config"], np.int64).T[:2].ravel()
                return add("Pad", x, pads, inputs[1])
            case "scatter" if not isinstance(inputs[1], str):
                return self._scatter(equation, *inputs)
            case "dot_general":
                return self._contract(equation, *inputs)
            case "conv_general_dilated" if max(params["lhs_dilation"]) == 1:
                return self._convolve(params, *inputs)
            case "reduce_window_max" | "reduce_window_sum":
                return self._pool(equation, x)
        return None

    def _get_sizes(self, sizes: Sequence[int]) -> Value:
        """Returns `sizes` as a vector, with each batch axis at the batch size of the input."""
        array = np.array(sizes, np.int64)
        if not _has_batch_axis(sizes):
            return array
        factors = np.where(array % _BATCH, 0, array // _BATCH)
        scaled = self.add_node("Mul", self.add_node("Shape", "images", end=1), factors)
        return self.add_node("Add", scaled, array - factors * _BATCH)

    def _reshape(self, x: Value, shape: Sequence[int]) -> str:
        return self.add_node("Reshape", x, [-1 if size % _BATCH == 0 else size for size in shape])

    def _slice(self, x: Value, starts: Any, ends: Any, axes: Any, strides: Any) -> str:
        return self.add_node("Slice", x, *map(self._get_sizes, (starts, ends)), axes, strides)

    def _stack(self, arrays: Sequence[Value], axis: int) -> str:
        expanded = [self.add_node("Unsqueeze", x, [axis]) for x in arrays]
        return self.add_node("Concat", *expanded, axis=axis)

    def _transpose(self, x: Value, axes: Any) -> Value:
        return self.add_node("Transpose", x, perm=axes) if isinstance(x, str) else x.transpose(axes)

    def _scatter(self, equation: Any, x: Value, indices: Value, updates: Value) -> str | None:
        """Supports `x.at[:, ...].set(updates)`, as a gather from the values of both arrays."""
        shape, _, update_shape = (var.aval.shape for var in equation.invars)
        numbers = equation.params["dimension_numbers"]
        is_batch_window = 0 in numbers.update_window_dims and 0 not in numbers.inserted_window_dims
        if not (is_batch_window and shape[0] == update_shape[0] == _BATCH):
            return None
        size, update_size = math.prod(shape[1:]), math.prod(update_shape[1:])
        kept, updated = np.split(np.arange(size + update_size, dtype=np.int32), [size])
        arguments = kept.reshape(1, *shape[1:]), indices, updated.reshape(1, *update_shape[1:])
        sources = np.asarray(equation.primitive.bind(*arguments, **equation.params))[0]
        flattened = [self.add_node("Flatten", array) for array in (x, updates)]
        return self.add_node("Gather", self.add_node("Concat", *flattened, axis=1), sources, axis=1)

    def _contract(self, equation: Any, *inputs: Value) -> str:
        ranks = [var.aval.ndim for var in equation.invars]
        summed, batched = equation.params["dimension_numbers"]
        if ranks[1] == 2 and summed == ((ranks[0] - 1,), (0,)) and not batched[0]:
            return self.add_node("MatMul", *inputs)
        letters = string.ascii_lowercase
        left, right = list(letters[: ranks[0]]), list(letters[-ranks[1] :])
        for left_axis, right_axis in *zip(*summed, strict=True), *zip(*batched, strict=True):
            right[right_axis] = left[left_axis]
        result = [left[axis] for axis in batched[0]]
        result += [letter for letter in left + right if (letter in left) != (letter in right)]
        formula = "{},{}->{}".format(*map("".join, (left, right, result)))
        return self.add_node("Einsum", *inputs, equation=formula)

    def _convolve(self, params: dict[str, Any], *inputs: Value) -> Value:
        *input_axes, output_axes = params["dimension_numbers"]  # Each is a permutation to NCHW.
        y = self.add_node(
            "Conv",
            *map(self._transpose, inputs, input_axes),
            strides=params["window_strides"],
            pads=np.ravel(params["padding"], "F"),
            dilations=params["rhs_dilation"],
            group=params["feature_group_count"],
        )
        return self._transpose(y, np.argsort(output_axes))

    def _pool(self, equation: Any, x: Value) -> Value | None:
        """Supports undilated windows over the spatial axes of an array with its channels last."""
        params, output = equation.params, equation.outvars[0].aval
        window, strides = params["window_dimensions"], params["window_strides"]
        dilations = *params["base_dilation"], *params["window_dilation"]
        if output.ndim < 3 or max(window[0], window[-1], strides[0], strides[-1], *dilations) > 1:
            return None
        axes = 0, output.ndim - 1, *range(1, output.ndim - 1)
        x, pads = self._transpose(x, axes), np.ravel(params["padding"][1:-1], "F")
        attributes = {"kernel_shape": window[1:-1], "strides": strides[1:-1], "pads": pads}
        if equation.primitive.name == "reduce_window_max":
            y = self.add_node("MaxPool", x, **attributes)
        else:
            mean = self.add_node("AveragePool", x, count_include_pad=1, **attributes)
            y = self.add_node("Mul", mean, np.asarray(math.prod(window), output.dtype))
        return self._transpose(y, np.argsort(axes))
