"""The definition of a study: rows of overrides on a config."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from resnets.config import identity
from resnets.config.loader import ConfigOrName, load_config, make_config
from resnets.config.local_imports import execute_file
from resnets.config.naming import format_setting
from resnets.config.schema import Config, Settings
from resnets.config.shipped import STUDIES, list_shipped_names, locate_file
from resnets.config.validation import check_only_evaluation, validate_settings
from resnets.errors import ConfigError

LENGTH_SETTINGS = {"train.steps", "train.epochs"}  # An override of either replaces both.


def grid(choices: Mapping[str, Sequence[Any]]) -> list[Settings]:
    """Returns the overrides for every combination of values.

    Args:
        choices: The values to try, by the setting's dotted name.

    Returns:
        One dict for each combination, with the last setting varying fastest.

    Example:
        >>> resnets.grid({"model.depth": [20, 32]})
        [{'model.depth': 20}, {'model.depth': 32}]
    """
    choices = {n: v.tolist() if isinstance(v, np.ndarray) else v for n, v in choices.items()}
    for name, values in choices.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise ConfigError(f"{name} needs a list of values to try, not {values!r}.")
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def serialize_overrides(overrides: Mapping[str, Any]) -> Settings:
    values = validate_settings(overrides)
    return {name: identity.serialize_value(value, name) for name, value in values.items()}


def name_overrides(variants: Sequence[Mapping[str, Any]]) -> list[str]:
    """Names each variant by its settings, with a hash if two variants would have one name."""
    records = [serialize_overrides(overrides) for overrides in variants]
    names = [", ".join(itertools.starmap(format_setting, record.items())) for record in records]
    return [
        f"{name} #{identity.compute_short_hash(record)}" if name and names.count(name) > 1 else name
        for name, record in zip(names, records, strict=True)
    ]


def select_rows(names: list[str], filters: Sequence[str] | None) -> set[str]:
    """Returns the names that contain one of `filters`, or all if there is none."""
    filters = [filters] if isinstance(filters, str) else filters or [""]
    if unused := [text for text in filters if not any(text in name for name in names)]:
        raise ConfigError(
            f"No row has {unused[0]!r} in its name. The rows: {'; '.join(names):.2000}."
        )
    return {name for name in names if any(text in name for text in filters)}


@dataclass(frozen=True)
class Row:
    """One row of a study's table.

    Args:
        name: The row's label, which is unique in its study.
        overrides: The row's settings, by dotted name.
        published: The published test error in percent, or text such as "fail".
        config: A config that replaces the study's.
        baseline: The name of the row to compare with, by default the first.
        search: Values to try for each setting. The lowest validation error selects one.
        evaluate: Settings that apply only to the evaluation of the trained runs.

    Example:
        >>> row = resnets.Row("plain", {"model.shortcut": "none"}, published="fail")
    """

    name: str
    overrides: Mapping[str, Any] = field(default_factory=dict)
    published: float | str | None = None
    _: KW_ONLY
    config: str | os.PathLike[str] | None = None
    baseline: str | None = None
    search: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    evaluate: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip() and self.name.isprintable()):
            raise ConfigError(f"A row's name is one line of text, not {self.name!r}.")
        published = (
            self.published.item() if isinstance(self.published, np.generic) else self.published
        )
        if not isinstance(published, int | float | str | None) or published in (
            math.inf,
            -math.inf,
        ):
            raise ConfigError(f"published is a finite number or text, not {self.published!r}.")
        is_missing = isinstance(published, float) and math.isnan(published)  # As pandas marks it.
        vars(self).update(published=None if is_missing else published)  # The dataclass is frozen.
        for overrides in self.overrides, self.evaluate, *self.candidates:
            if "seed" in serialize_overrides(overrides):
                raise ConfigError("A row cannot set the seed: every row runs on the same seeds.")
        check_only_evaluation(self.evaluate)

    @property
    def candidates(self) -> list[Settings]:
        """The overrides for each combination in `search`: `[{}]` if the row has no search."""
        return grid(self.search)


@dataclass(frozen=True)
class Study:
    """A table of experiments, each of which runs on several seeds.

    Args:
        config: The path or shipped name of the config that the rows modify.
        rows: Each is a `Row`, or a dict of overrides, which becomes a `Row` named after them.
        title: The report's title.
        seeds: The number of seeds for each row.
        overrides: Settings for every row, by dotted name.
        per_epoch: Whether to evaluate after every epoch, and report the source's "mean / min".
        file: The file that defines the study, which `load_study` sets.

    Example:
        >>> study = resnets.Study("quickstart", resnets.grid({"model.depth": [8, 14]}), seeds=2)
    """

    config: str | os.PathLike[str]
    rows: Sequence[Any]
    _: KW_ONLY
    title: str = ""
    seeds: int = 3
    overrides: Mapping[str, Any] = field(default_factory=dict)
    per_epoch: bool = False
    file: Path | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.config, str | os.PathLike):
            raise ConfigError("A study's config is a path or a shipped name. Use overrides on it.")
        if not self.rows or not all(isinstance(row, Row | Mapping) for row in self.rows):
            raise ConfigError("A study needs a list of rows: resnets.Row, or overrides by name.")
        labels = iter(name_overrides([row for row in self.rows if not isinstance(row, Row)]))
        rows = [r if isinstance(r, Row) else Row(next(labels) or "default", r) for r in self.rows]
        names = [row.name for row in rows]
        for row in rows:
            if names.count(row.name) > 1:
                raise ConfigError(f"Two rows are named {row.name!r}.")
            if row.baseline not in (None, *names):
                raise ConfigError(f"The baseline {row.baseline!r} of {row.name!r} is no row.")
        vars(self).update(rows=rows, overrides=self.overrides or {})  # The dataclass is frozen.

    @property
    def name(self) -> str:
        return self.file.stem if self.file else "study"

    def make_config(self, row: Row, *overrides: Mapping[str, Any]) -> Config:
        """Loads the row's config, relative to the study's file. Later `overrides` take priority."""
        merged: Settings = {}
        for layer in self.overrides, row.overrides, *overrides:
            replaced = LENGTH_SETTINGS if LENGTH_SETTINGS & layer.keys() else ()
            merged = {name: v for name, v in merged.items() if name not in replaced} | dict(layer)
        source = row.config or self.config
        if self.file and source not in list_shipped_names():
            source = self.file.parent / Path(source).expanduser()
        return load_config(source, merged)


def load_study(source: str | os.PathLike[str]) -> Study:
    """Loads the study that a Python file's `get_study()` returns.

    Args:
        source: The file's path, or the name of a shipped study.

    Returns:
        The study, with its `file` set.

    Example:
        >>> rows = resnets.load_study("shortcuts").rows
    """
    path = locate_file(source, STUDIES)
    if not isinstance(study := execute_file(path, "get_study")["get_study"], Study):
        raise ConfigError(f"{path} must define get_study(), which returns a resnets.Study.")
    return replace(study, file=path.absolute())


def collect_configs(source: Study | ConfigOrName) -> list[ConfigDict]:
    """Returns every config that `source` defines. A file may define a config and a study."""
    if isinstance(source, ConfigDict):
        return [source]
    if isinstance(source, Study):
        return [source.make_config(row, values) for row in source.rows for values in row.candidates]
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"Expected a config, a study or a file, not a {type(source).__name__}.")
    path = locate_file(source)
    namespace = execute_file(path, "get_config", "get_study")
    if not isinstance(study := namespace["get_study"], Study):
        return [make_config(path, namespace)]
    configs = collect_configs(replace(study, file=path.absolute()))
    return configs if namespace["get_config"] is None else [make_config(path, namespace), *configs]
