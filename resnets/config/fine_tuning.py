"""Derives the settings of a fine-tuning run from the run that it starts from."""

from collections.abc import Collection
from pathlib import Path

from resnets.config.settings import Settings
from resnets.config.settings.data import CROP_SETTINGS, get_in_memory_shape
from resnets.config.shipped import locate_run
from resnets.config.stored_config import read_stored_config
from resnets.data.catalog import CATALOG
from resnets.errors import RunError

_NOT_INHERITED = "model.bn_groups", "model.init", "model.zero_init"


def derive_fine_tuning_settings(given: Settings, assigned: Collection[str]) -> Settings:
    """Returns the changes that `train.finetune` makes to unresolved settings, and clears it.

    A setting in `assigned` keeps its value.
    """
    if not (given.get("train.finetune") and (source := given["train.init_from"])):
        return {"train.finetune": False}
    changes: Settings = {"train.init_classifier": "probe", "train.freeze": ("bn_statistics",)}
    try:
        parent = read_stored_config(Path(locate_run(source)).expanduser())["settings"]
    except RunError:
        parent = {}  # A run can resume without its parent, and a new one reports this later.
    changes |= {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in parent.items()
        if name.startswith("model.") and name not in _NOT_INHERITED and not isinstance(value, dict)
    }
    if parent:
        changes |= _derive_image_settings(given, assigned, {"data.shape": None} | parent)
        if not parent["model.bn_groups"]:  # It has no BN.
            del changes["train.freeze"]
    return {n: v for n, v in changes.items() if n not in assigned} | {"train.finetune": False}


def _derive_image_settings(
    given: Settings, assigned: Collection[str], parent: Settings
) -> Settings:
    """Gives the network images of the size and normalisation that it was trained on."""
    names = "data.normalize", "data.size", "data.interpolation", "data.resize", "data.canvas"
    changes = {name: parent.get(name) for name in names}
    if not (shape := get_in_memory_shape(parent)):
        is_built_in = given["data.name"] in CATALOG
        return changes | {"data.resize": parent["data.size"] if is_built_in else None}
    if {"data.size", *CROP_SETTINGS}.isdisjoint(assigned):
        return changes | {"data.shape": tuple(shape)}
    return changes | {"data.size": shape[0]}
