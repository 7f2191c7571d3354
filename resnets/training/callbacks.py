"""Calls the functions of `train.callbacks`, and checks the scalars that they return."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from resnets.config.settings.train import get_function_name
from resnets.errors import ConfigError
from resnets.runs.metric_writer import Row, check_scalar_name
from resnets.training.trained_model import TrainedModel


def run_callbacks(
    callbacks: tuple[Callable[[TrainedModel, Row], Any], ...], trained: TrainedModel, row: Row
) -> dict[str, float]:
    """Returns the scalars of all callbacks. Each one's `row` includes those of the earlier ones."""
    scalars: dict[str, float] = {}
    for callback in callbacks:
        label = f"train.callbacks: {get_function_name(callback)}"
        try:
            result = callback(trained, row | scalars)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[:2][-1]
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise ConfigError(
                f"{label} failed at step {trained.step:,} ({frame.filename}, line {frame.lineno}): "
                f"{cause}"
            ) from error
        if result is None:
            continue
        named = result if isinstance(result, Mapping) else {get_function_name(callback): result}
        for name, value in named.items():
            check_scalar_name(label, name, row | scalars)
            if not _is_real_scalar(value):
                raise ConfigError(
                    f"{label} must return None, a scalar or a dict of scalars, but {name} is "
                    f"{' '.join(repr(value).split()):.60}."
                )
            scalars[name] = float(value)
    return scalars


def _is_real_scalar(value: Any) -> bool:
    if not hasattr(value, "dtype"):
        return isinstance(value, int | float)
    return value.shape == () and np.can_cast(value.dtype, np.float64)
