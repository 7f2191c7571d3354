"""What a setting is: its type, its condition and its help text."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

Settings = dict[str, Any]  # Values by dotted name.


@dataclass(frozen=True)
class ValueType:
    type: type  # Text from the command line is parsed as this type.
    expected: str
    accepts: Callable[[Any], bool] = lambda _: True
    item: ValueType | None = None
    accepts_parts: bool = False
    convert: Callable[[Any], Any] | None = None  # Gives the canonical value, or a ValueError.
    keeps_order: bool = False  # Else a tuple's items are sorted.


@dataclass(frozen=True)
class Condition:
    description: str
    is_met: Callable[[Settings], bool]


@dataclass(frozen=True)
class Setting:
    default: Any
    kind: ValueType
    help: str  # Markdown, with links relative to docs/.
    condition: Condition | None = None  # The setting is inactive unless this is met.
    affects_result: bool = True


def one_of(*choices: str, part: str = "") -> ValueType:
    expected = f"one of {', '.join(choices)}" + (f", or {part}" if part else "")
    return ValueType(str, expected, choices.__contains__, accepts_parts=bool(part))


def integer_between(low: int, high: int = 2**31 - 1) -> ValueType:
    return ValueType(int, f"an integer from {low:,} to {high:,}", lambda n: low <= n <= high)


def tuple_of(item: ValueType, keeps_order: bool = False) -> ValueType:
    expected = f"a tuple, each item {item.expected}"
    return ValueType(tuple, expected, item=item, keeps_order=keeps_order)


def when(name: str, *allowed: Any) -> Condition:
    description = f"{name} is {' or '.join(map(str, allowed))}"
    return Condition(description, lambda values: values[name] in allowed)


def when_nonzero(name: str) -> Condition:
    return Condition(f"{name} is above 0", lambda values: bool(values[name]))


TEXT = ValueType(str, "text", bool)
BOOL = ValueType(bool, "true or false")
NUMBER = ValueType(float, "a finite number", math.isfinite)
POSITIVE = ValueType(float, "a number above 0", lambda x: 0 < x < math.inf)
NON_NEGATIVE = ValueType(float, "a number, 0 or more", lambda x: 0 <= x < math.inf)
BELOW_ONE = ValueType(float, "a number from 0 to below 1", lambda x: 0 <= x < 1)
COUNT, BATCH_SIZE = integer_between(1), integer_between(1, 2**16)
UnhashedSetting = partial(Setting, affects_result=False)  # Not part of an experiment's identity.
