"""Fills in unset settings, and rejects those that are invalid or would have no effect."""

import math
from collections.abc import Mapping
from pathlib import Path

from ml_collections import ConfigDict

from resnets.config.fine_tuning import derive_fine_tuning_settings
from resnets.config.parts import MissingPart
from resnets.config.resumption import resolve_resumption
from resnets.config.schema import Config, Origin, flatten, get_assigned_settings, unflatten
from resnets.config.settings import SETTINGS, Settings
from resnets.config.settings.data import (
    check_images,
    count_classes_and_images,
    derive_image_settings,
)
from resnets.config.settings.model import derive_model_value
from resnets.config.settings.train import check_training
from resnets.config.shipped import locate_run
from resnets.config.validation import validate_settings, validate_value
from resnets.data.catalog import CATALOG
from resnets.errors import ConfigError

DEFAULT_STEPS = 64_000
_DISABLING_VALUES = {
    "model.shortcut": "none",
    "model.shortcut_dropout": "0",
    "model.dropout": "false",
    "train.weight_decay": "0",
    "train.momentum": "0",
    "train.milestones": "()",
}


def resolve(config: ConfigDict, count_steps: bool = True) -> Config:
    """Returns a copy in which every active setting has its value, and every other is None.

    If `count_steps` is false, train.epochs is not converted to steps, which may need the data.
    """
    given, origins = validate_settings(flatten(config)), get_assigned_settings(config)
    given |= derive_fine_tuning_settings(given, origins)
    given |= derive_image_settings(given)
    explicit = _find_explicit(given, origins)
    values, inactive = _apply_conditions(given, explicit, derive=True)
    for name, condition in inactive.items():
        if name in explicit:
            raise ConfigError(
                f"{name}={given[name]} would have no effect: it applies only when {condition}."
            )
    for name, value in given.items():
        is_assigned = name in origins or not SETTINGS[name].condition
        if value is None and is_assigned and name not in inactive:
            _check_none_allowed(name)
    values["train.init_from"] = values["train.init_from"] and locate_run(values["train.init_from"])
    for name in "data.dir", "train.init_from":
        values[name] = values[name] and str(Path(values[name]).expanduser().absolute())
    for name, value in values.items():
        if isinstance(value, MissingPart) and is_needed_for_inference(name):
            raise ConfigError(format_missing_part(name, value))
    _derive_from_data(values, count_steps)
    resolve_resumption(values, origins)
    check_training(values)
    check_images(values)
    return unflatten(values)


def is_needed_for_inference(name: str) -> bool:
    """Returns whether a user-defined part in the setting `name` shapes the forward pass."""
    return name.startswith("model.") and name != "model.init"


def format_missing_part(name: str, part: MissingPart) -> str:
    return (
        f"That run uses your own {name}, {part.record['part']}, and a run directory holds no code. "
        f"Use the config file that defines it, or assign config.{name} in Python."
    )


def find_inactive_settings(
    given: Settings, origins: Mapping[str, Origin]
) -> tuple[set[str], set[str]]:
    """Returns a config file's inactive settings: those to discard, and those that it assigned."""
    explicit = _find_explicit(given, origins)
    # Nothing is derived from model.depth, which may be invalid until overrides are applied.
    values, inactive = _apply_conditions(given, explicit, derive=False)
    dependencies = {"model.zero_channels": "model.widening", "model.stride_on": "model.unit"}
    names = inactive.keys() - {name for name, on in dependencies.items() if values[on] is None}
    return names - explicit, names & explicit


def _find_explicit(given: Settings, origins: Mapping[str, Origin]) -> set[str]:
    return {n for n, origin in origins.items() if origin == Origin.CALLER and given[n] is not None}


def _check_none_allowed(name: str) -> None:
    """None reads as "disabled", so it must not select a default that is enabled."""
    if name == "seed" or (SETTINGS[name].default and name != "name"):
        advice = f"It must be {SETTINGS[name].kind.expected}."
        if value := _DISABLING_VALUES.get(name):
            advice = f"To disable it, use {name}={value}."
        raise ConfigError(f"{name} cannot be None. {advice}")


def _apply_conditions(
    given: Settings, explicit: set[str], derive: bool
) -> tuple[Settings, dict[str, str]]:
    """Returns each setting's value, and the unmet condition of each inactive setting."""
    values: Settings = {}
    inactive = {}
    for name, setting in SETTINGS.items():
        if setting.condition and not setting.condition.is_met(values):
            values[name], inactive[name] = None, setting.condition.description
        else:
            value = setting.default if given.get(name) is None else given[name]
            values[name] = derive_model_value(name, value, values) if derive else value
    if values["train.steps"] and values["train.epochs"]:
        used, unused = "train.steps", "train.epochs"
        if used not in explicit:
            used, unused = unused, used
        values[unused], inactive[unused] = None, f"{used} is None"
    return values, inactive


def _derive_from_data(values: Settings, count_steps: bool) -> None:
    """Sets data.classes and train.steps, so that the network and schedule need no data."""
    needs_classes = values["data.name"] not in CATALOG and not values["data.classes"]
    if (epochs := count_steps and values["train.epochs"]) or needs_classes:
        class_count, image_count = count_classes_and_images(values)
        if needs_classes:
            values["data.classes"] = class_count
        if epochs:
            steps = max(1, math.ceil(epochs * image_count / values["train.batch_size"]))
            values |= {"train.steps": validate_value("train.steps", steps), "train.epochs": None}
    if not (values["train.steps"] or values["train.epochs"]):
        values["train.steps"] = DEFAULT_STEPS
