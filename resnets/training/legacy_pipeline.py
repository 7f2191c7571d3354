"""Handles the runs that 0.5.0 or 0.4.0 began on class directories, which always streamed."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ml_collections import ConfigDict

from resnets import console
from resnets.config import identity
from resnets.config.parts import MissingPart
from resnets.config.resolver import resolve
from resnets.config.schema import Config, flatten, get_assigned_settings, unflatten
from resnets.config.settings import SETTINGS
from resnets.data import sources
from resnets.errors import ResnetsError, RunError
from resnets.runs.run_directory import RunDirectory, RunRecord


def keep_legacy_pipeline(config: ConfigDict, records: Iterable[RunRecord]) -> ConfigDict:
    """Returns the unresolved `config`, set to stream if an old run in `records` has its images."""
    values = flatten(config)
    fingerprints = {record.data_fingerprint for record in records if _is_legacy(record)}
    if not fingerprints or values.get("data.name") != "folder" or values.get("data.shape"):
        return config
    try:
        directory = values.get("data.dir") and str(Path(values["data.dir"]).expanduser().absolute())
        collection = sources.open_collection("folder", directory, validation=False)
    except ResnetsError:  # Resolving the config reports it.
        return config
    if collection.fingerprint not in fingerprints:
        return config
    # A crop selects streaming, and a class count accepts a layout that is now ambiguous.
    defaults = {
        "data.crop": SETTINGS["data.crop"].default,
        "data.classes": len(collection.class_names),
    }
    values |= {name: value for name, value in defaults.items() if not values.get(name)}
    return unflatten(values, get_assigned_settings(config))


def resolve_for_stored_runs(config: ConfigDict, runs: Iterable[RunDirectory]) -> Config:
    """Resolves `config` as an earlier release did, if one of `runs` is that release's run of it."""
    for run in runs if flatten(config).get("data.name") == "folder" else ():
        with contextlib.suppress(RunError):  # It holds no readable run.
            record = run.read_record()
            _warn_of_legacy_recipe(config, run, record)
            if (legacy := keep_legacy_pipeline(config, [record])) is not config:
                requested = replace(record, settings=identity.serialize_settings(resolve(legacy)))
                if not identity.list_differences(record.identity, requested.identity):
                    return resolve(legacy)
    return resolve(config)


def _warn_of_legacy_recipe(config: ConfigDict, run: RunDirectory, record: RunRecord) -> None:
    """`finetune` had `optax.adam` as a custom optimiser, which only that release's file defines."""
    optimizer = flatten(config).get("train.optimizer")
    was_custom = isinstance(record.settings["train.optimizer"], dict)
    is_old_recipe = _is_legacy(record) and record.settings["name"] == "finetune" and was_custom
    if is_old_recipe and isinstance(optimizer, str | MissingPart) and not run.result.exists():
        console.log_warning(
            f"{run.path} is an unfinished run of an earlier release's finetune recipe. To resume "
            "it, repeat its command with that release's configs/finetune.py as --config."
        )


def _is_legacy(record: RunRecord) -> bool:
    return record.settings["data.name"] == "folder" and "data.shape" not in record.settings
