"""Makes labels that show every difference between experiments.

An experiment's traits are its recorded settings, its "name", and facts such as its data and parent.
"""

import itertools
import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from resnets.config import identity, parts
from resnets.config.settings import SETTINGS, Settings

# Their last components would be mistaken for `name`, `train.batch_size` and `data.size`.
_QUALIFIED_NAMES = ("data.name", "eval.batch_size", "eval.size")


@dataclass(frozen=True)
class Digested:
    """A trait that is shown by its `text` and compared by its `digest`."""

    text: str = field(compare=False)
    digest: str

    def __str__(self) -> str:
        return self.text


def make_labels(experiments: list[Settings]) -> list[str]:
    """Returns a distinct label for each experiment, with every trait in which any two differ."""
    columns = format_differing_traits(experiments)
    names_differ = len({traits["name"] for traits in experiments}) > 1
    labels = []
    for index, traits in enumerate(experiments):
        phrases = {name: f"{shorten_name(name)} {texts[index]}" for name, texts in columns.items()}
        shown = [phrase for name, phrase in phrases.items() if traits.get(name) is not None]
        prefix = [traits["name"]] if names_differ or not columns else []
        labels.append(", ".join([*prefix, *(shown or phrases.values())]))
    if len(set(labels)) == len(labels):
        return labels
    return [f"{number}: {label}" for number, label in enumerate(labels, start=1)]


def describe_differences(experiments: list[Settings]) -> str:
    """Returns text such as "shortcut none vs identity; depth 20 vs 32", or "" if none differ."""
    columns = format_differing_traits(experiments)
    return "; ".join(f"{shorten_name(n)} {' vs '.join(texts)}" for n, texts in columns.items())


def format_setting(name: str, recorded: object) -> str:
    text = identity.format_setting_value(recorded)
    return text if name == "name" else f"{shorten_name(name)} {text}"


def wrap_label(label: str, width: int) -> list[str]:
    """Breaks lines only after a comma or semicolon, so that a value stays beside its name."""
    protected = re.sub(r"(?<![,;]) ", "\0", label)
    lines = textwrap.wrap(protected, width, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines] or [""]


def shorten_name(name: str) -> str:
    return name if name in _QUALIFIED_NAMES or name not in SETTINGS else name.rpartition(".")[2]


def format_differing_traits(experiments: list[Settings]) -> dict[str, list[str]]:
    """Returns each experiment's text for each trait that differs."""
    columns = {}
    for name in dict.fromkeys(name for traits in experiments for name in traits if name != "name"):
        values = [traits.get(name) for traits in experiments]
        if _any_differ(name, values):
            columns[name] = format_values(name, values)
    return columns


def _values_differ(name: str, first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        # Without the code, 0.4.0's digest of a part cannot be compared with a traced one.
        is_comparable = parts.has_source_digest(first) == parts.has_source_digest(second)
        return not (is_comparable and identity.is_same_value(first, second))
    if name in SETTINGS:
        # An inactive setting is None, which is implied by the setting that disables it.
        default = (
            "pad" if name == "model.widening" else identity.serialize_value(SETTINGS[name].default)
        )
        first, second = (default if value is None else value for value in (first, second))
    return first != second


def _any_differ(name: str, values: list[Any]) -> bool:
    distinct = {repr(value): value for value in values}.values()  # Else 1,000 runs take minutes.
    return any(_values_differ(name, *pair) for pair in itertools.combinations(distinct, 2))


def format_values(name: str, values: list[Any]) -> list[str]:
    """Returns each value's text, with its digest if a different value has the same text."""
    texts, by_text = list(map(identity.format_setting_value, values)), defaultdict(list)
    for text, value in zip(texts, values, strict=True):
        by_text[text].append(value)
    ambiguous = {text for text, same_text in by_text.items() if _any_differ(name, same_text)}
    for index, value in enumerate(values):
        if texts[index] in ambiguous and isinstance(value, Digested):
            texts[index] += f" #{value.digest[:8]}"
        elif texts[index] in ambiguous and isinstance(value, dict):
            texts[index] += f" #{identity.compute_short_hash({name: value})}"
    return texts
