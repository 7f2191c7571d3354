"""Validates the names and values of settings, and parses values from the command line."""

import ast
import difflib
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from resnets.config.settings import SETTINGS, Settings
from resnets.config.settings.definitions import ValueType
from resnets.errors import ConfigError
from resnets.models.orderings import Ordering

BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_EVALUATION_SETTINGS = ("data.dir", "train.precision", "train.batch_size", "eval.*", "speed.*")


def get_value_type(name: str) -> ValueType:
    if name in SETTINGS:
        return SETTINGS[name].kind
    key = name.rpartition(".")[2]
    matches = [known for known in SETTINGS if known.rpartition(".")[2] == key]
    matches = matches or difflib.get_close_matches(name, SETTINGS, n=1, cutoff=0.7)
    hint = f"Did you mean {' or '.join(matches)}?" if matches else "`resnets --help` lists them."
    raise ConfigError(f"There is no setting {name}. {hint}")


def parse_value(name: str, text: str) -> Any:
    """Parses `text`, or returns it unchanged for `validate_value` to reject."""
    kind = get_value_type(name)
    if text == "None":  # "none" is a choice of some settings.
        return None
    if kind.type is str:
        return text
    if kind.type is bool:
        return BOOLEANS.get(text.lower(), text)
    if (kind.item or kind).type is int and re.search(r"\d\.\d{3}\b", text):
        raise ConfigError(
            f"{name}={text} is ambiguous: a point is a decimal point, not a thousands separator. "
            f"Write integers with digits only, such as {text.replace('.', '')}."
        )
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def validate_value(name: str, value: Any) -> Any:
    """Returns `value` in its canonical type, so that 1 and 1.0 identify the same experiment."""
    kind = get_value_type(name)
    is_part = isinstance(value, Ordering) if name == "model.ordering" else callable(value)
    if value is None or (kind.accepts_parts and is_part):
        return value
    try:
        return _convert_value(kind, value)
    except (ValueError, OverflowError):
        raise ConfigError(f"{name} must be {kind.expected}, not {value!r}.") from None


def validate_settings(values: Mapping[str, Any]) -> Settings:
    return {name: validate_value(name, value) for name, value in values.items()}


def check_only_evaluation(names: Iterable[str]) -> None:
    for name in names:
        if not any(fnmatchcase(name, pattern) for pattern in _EVALUATION_SETTINGS):
            allowed = ", ".join(_EVALUATION_SETTINGS)
            raise ConfigError(f"{name} was fixed in training. Only {allowed} can change.")


def _convert_value(kind: ValueType, value: Any) -> Any:
    if kind.convert:
        return kind.convert(value)
    if kind.item:
        items = value if isinstance(value, tuple | list) else [value]
        converted = [_convert_value(kind.item, item) for item in items]
        return tuple(converted if kind.keeps_order else sorted(converted))
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    is_number = isinstance(value, numbers.Real) and type(value) is not bool
    if kind.type in (int, float) and is_number and kind.type(value) == value:
        value = kind.type(value)
    if type(value) is not kind.type or not kind.accepts(value):
        raise ValueError
    return value
