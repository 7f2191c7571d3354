"""Builds the programs whose traces identify the user-defined functions of training.

As in `part_programs`, they and their inputs must compute the same in every release.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnets.config.part_programs import Program

Shape = tuple[int, ...]
_SAMPLE_STEPS = np.int32([0, *(3**power // 2**power for power in range(34))])  # Up to 647,159.


def _make_loss_program(loss: Any, images_shape: Shape, class_count: int) -> Program:
    def run_loss(index: Array, inputs: tuple[Array, Array, Array]) -> Any:
        logits, scores, cotangent = inputs
        values, pullback = jax.vjp(lambda x: loss(x, jax.nn.softmax(scores)), logits)
        _check_array("the result", values, cotangent.shape, must_be_float=True)
        return values, pullback(cotangent.astype(values.dtype))

    rows = images_shape[0], class_count
    return Program(run_loss, _make_inputs(rows, rows, rows[:1]))


def _make_metrics_program(metrics: Any, images_shape: Shape, class_count: int) -> Program:
    def run_metrics(index: Array, inputs: tuple[Array, Array]) -> Any:
        logits, scores = inputs
        values_by_name = metrics(logits, jax.nn.softmax(scores))
        for name, values in values_by_name.items():
            _check_array(f"the result of {name}", values, logits.shape[:1])
        return values_by_name

    rows = images_shape[0], class_count
    return Program(run_metrics, _make_inputs(rows, rows))


def _make_schedule_program(schedule: Any, images_shape: Shape, class_count: int) -> Program:
    def compute_rate(step: Array) -> Array:
        rate = schedule(step)
        _check_array("the result", rate, ())
        return jnp.asarray(rate, jnp.float32)

    return Program(lambda index, _: jax.lax.map(compute_rate, index + _SAMPLE_STEPS), ())


def _make_augment_program(augment: Any, images_shape: Shape, class_count: int) -> Program:
    def run_augment(index: Array, inputs: tuple[Array, Array]) -> Any:
        images, scores = inputs
        outputs = augment(jax.random.key(index), images, jax.nn.softmax(scores))
        if not isinstance(outputs, tuple | list) or len(outputs) != 2:
            raise TypeError("the result is not a pair")
        for name, output, expected in zip(("images", "targets"), outputs, inputs, strict=True):
            _check_array(f"the returned array of {name}", output, expected.shape, True)
        return tuple(outputs)

    return Program(run_augment, _make_inputs(images_shape, (images_shape[0], class_count)))


def _make_inputs(*shapes: Shape) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)


def _check_array(label: str, value: Any, shape: Shape, must_be_float: bool = False) -> None:
    if not isinstance(value, jax.typing.ArrayLike):
        raise TypeError(f"{label} is a {type(value).__name__}, expected an array of shape {shape}")
    if jnp.shape(value) != shape:
        raise TypeError(f"{label} has shape {jnp.shape(value)}, expected {shape}")
    if must_be_float and not jnp.issubdtype(dtype := jnp.result_type(value), jnp.floating):
        raise TypeError(f"{label} has dtype {dtype}, expected a floating-point one")


# By setting: a function of the part, the shape of a batch of images, and the class count.
PROGRAM_FACTORIES: dict[str, Callable[[Any, Shape, int], Program]] = {
    "data.augment": _make_augment_program,
    "train.loss": _make_loss_program,
    "train.metrics": _make_metrics_program,
    "train.schedule": _make_schedule_program,
}
