"""Matches a data set's classes to a model's outputs by name."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from resnets.data.catalog import IMAGENET_CLASSES
from resnets.data.readers import imagenet_archives
from resnets.errors import DataError


def normalize_class_name(name: str) -> str:
    """Ignores case, the kind of word separator and a number's leading zeros."""
    name = re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
    return str(int(name)) if name.isdecimal() else name


def match_classes(
    data_names: Sequence[str], model_names: Sequence[str], is_imported: bool, has_label_order: bool
) -> np.ndarray:
    """Returns the model's output index for each of `data_names`, or raises DataError.

    Imported weights may use other names for the same classes. For them, a numeric name is an
    output index, and so is a label that the data set defines (`has_label_order`). A label that
    has only a number is an output index of any model whose classes have names.
    """
    aliases = _build_aliases(model_names)
    indices = [_find_class(name, model_names, aliases) for name in data_names]
    if None in indices:
        fallback: Sequence[int] = ()
        is_numeric = all(name.isdecimal() and int(name) < len(model_names) for name in data_names)
        is_named = not any(name.isdecimal() for name in model_names)
        if is_numeric and (is_imported or (has_label_order and is_named)):
            fallback = [int(name) for name in data_names]
        elif is_imported and has_label_order and len(data_names) == len(model_names):
            fallback = range(len(data_names))
        if fallback and all(i in (None, j) for i, j in zip(indices, fallback, strict=True)):
            indices = list(fallback)

    matched: dict[int, str] = {}
    for name, index in zip(data_names, indices, strict=True):
        if index is None:
            examples = ", ".join(map(repr, model_names[:5]))
            hint = " To name its outputs, import it again with --class-names=FILE."
            raise DataError(
                f"The data's class {name!r} matches none of the model's {len(model_names):,} "
                f"classes, which begin with {examples}.{hint if is_imported else ''}"
            )
        if index in matched:
            raise DataError(
                f"The data's classes {matched[index]!r} and {name!r} both match the model's class "
                f"{model_names[index]!r}."
            )
        matched[index] = name
    return np.array(list(matched), np.int32)


def _build_aliases(model_names: Sequence[str]) -> dict[str, set[int]]:
    """Maps each normalised name to output indices. "tench, Tinca tinca" also gives "tench"."""
    short_names: dict[str, set[int]] = {}
    full_names: dict[str, set[int]] = {}
    for index, name in enumerate(model_names):
        short_names.setdefault(normalize_class_name(name.partition(",")[0]), set()).add(index)
        full_names.setdefault(normalize_class_name(name), set()).add(index)
    is_imagenet = (
        len(model_names) == IMAGENET_CLASSES
    )  # TFDS, which has the names, is slow to import.
    if is_imagenet and tuple(model_names) == imagenet_archives.get_class_names():
        full_names |= {synset: {i} for i, synset in enumerate(imagenet_archives.read_synsets())}
    return short_names | full_names


def _find_class(name: str, model_names: Sequence[str], aliases: dict[str, set[int]]) -> int | None:
    normalized = normalize_class_name(name)
    synset = re.match(r"n\d{8}\b", normalized)
    indices = aliases.get(normalized) or aliases.get(synset[0] if synset else "", set())
    if len(indices) > 1:  # For example, two names differ only in case.
        indices = {index for index in indices if model_names[index] == name}
    return min(indices) if len(indices) == 1 else None
