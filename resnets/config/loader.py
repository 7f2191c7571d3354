"""Builds configs from config files, overrides and stored settings."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, FieldReference

from resnets.config.local_imports import execute_file
from resnets.config.parts import MissingPart
from resnets.config.resolver import find_inactive_settings, resolve
from resnets.config.schema import (
    INITIAL_VALUES,
    Config,
    Origin,
    Settings,
    flatten,
    get_assigned_settings,
    unflatten,
)
from resnets.config.shipped import CONFIGS, find_run_source, locate_file
from resnets.config.stored_config import read_stored_config
from resnets.config.validation import check_only_evaluation, validate_settings
from resnets.errors import ConfigError
from resnets.models.orderings import Ordering

type ConfigOrName = ConfigDict | str | os.PathLike[str]


def load_config(
    source: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> Config:
    """Loads the config that a Python file's `get_config()` returns.

    Args:
        source: The file's path, the name of a shipped config, or a run, whose settings are read.
            A run holds no code, so the caller assigns any user-defined part again.
        overrides: Values that replace the file's, by dotted name.

    Returns:
        A locked ConfigDict with every setting.

    Example:
        >>> config = resnets.load_config("cifar_preact", {"model.depth": 20})
    """
    if run_directory := find_run_source(source):
        stored = restore_parts(read_stored_config(run_directory)["settings"])
        config = unflatten(INITIAL_VALUES | validate_settings(stored), origins={})
    else:
        path = locate_file(source)
        config = make_config(path, execute_file(path, "get_config"))
    apply_overrides(config, overrides or {})
    return config


def as_config(source: ConfigOrName) -> ConfigDict:
    return load_config(source) if isinstance(source, str | os.PathLike) else source


def make_config(path: Path, namespace: Mapping[str, Any]) -> Config:
    """Completes the config in `namespace`, the result of `execute_file(path, "get_config")`."""
    if not isinstance(config := namespace["get_config"], ConfigDict):
        raise ConfigError(
            f"{path} must define get_config(), which returns a ConfigDict. A study file can "
            "define it too, or a config file can import the study's parts."
        )
    values = INITIAL_VALUES | validate_settings(flatten(config))
    origins = get_assigned_settings(config)
    if origins.get("name") != Origin.CALLER or values["name"] in (None, INITIAL_VALUES["name"]):
        values["name"] = path.stem
    discarded, conflicting = find_inactive_settings(values, origins)
    # A conflicting value remains an error, unless an override activates its setting.
    origins = {n: Origin.CALLER if n in conflicting else Origin.FILE for n in origins}
    # A user's file may be in the same directory, and may be an edited copy of a recipe.
    is_recipe = namespace.get("RECIPE_NAME") == path.stem and path.resolve().parent == CONFIGS
    # References stay lazy, so that a value derived with `get_ref` follows an override.
    fields = flatten(config, keep_references=True)
    references = {name: f for name, f in fields.items() if isinstance(f, FieldReference)}
    return unflatten(
        values | references | dict.fromkeys(discarded),
        {} if is_recipe else {name: origins[name] for name in origins.keys() - discarded},
    )


def apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    config.update_from_flattened_dict(validate_settings(overrides))


def restore_parts(settings: Settings) -> Settings:
    """Replaces each stored record of a user-defined part by a placeholder."""
    restored = {n: MissingPart(v, n) if isinstance(v, dict) else v for n, v in settings.items()}
    if isinstance(record := settings.get("model.ordering"), dict):  # It is data, and stored whole.
        arguments = {key: tuple(steps) for key, steps in record["arguments"].items()}
        restored["model.ordering"] = Ordering(**arguments)
    return restored


def restore_config(settings: Mapping[str, Any], base: ConfigDict | None = None) -> Config:
    """Resolves the stored `settings` of a run or a weight file, on top of `base` or the defaults.

    A stored None selects the default, and a stored value of an inactive setting is discarded.
    """
    base = ConfigDict() if base is None else base
    origins = {n: origin for n, origin in get_assigned_settings(base).items() if n not in settings}
    return resolve(unflatten(INITIAL_VALUES | flatten(base) | dict(settings), origins))


def override_evaluation(resolved: ConfigDict, overrides: Mapping[str, Any]) -> Config:
    """Returns a resolved copy of a trained model's config, with evaluation `overrides` applied."""
    config = unflatten(flatten(resolved), origins={})  # A deep copy would alter a part.
    apply_overrides(config, overrides)
    check_only_evaluation(overrides)
    if "eval.size" in overrides and "eval.shorter_side" not in overrides:
        config.eval.shorter_side = None  # The stored value was chosen for the stored size.
    return resolve(config)
