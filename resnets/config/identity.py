"""Computes and compares identities, which decide whether two runs are the same experiment."""

import hashlib
import json
from typing import Any

from ml_collections import ConfigDict

from resnets.config import parts
from resnets.config.schema import flatten
from resnets.config.settings import SETTINGS, Settings

# These keys are hashed, so they cannot change.
DATA_FINGERPRINT, _PARENT_DIGEST = "the data's fingerprint", "the starting weights' digest"


def serialize_settings(resolved: ConfigDict, prefix: str = "") -> Settings:
    """Returns the settings that start with `prefix` as JSON data, tracing user-defined parts."""
    values = {name: value for name, value in flatten(resolved).items() if name.startswith(prefix)}
    settings = {name: serialize_value(value, name) for name, value in values.items()}
    if names := [name for name, value in values.items() if parts.needs_tracing(value)]:
        from resnets.config import network_spec, part_tracing  # JAX is slow to import.

        network, batch_size = network_spec.make_network_spec(resolved), resolved.train.batch_size
        # In this order, an error in a model's part is not attributed to the optimiser.
        for name in sorted(names):
            settings[name] |= part_tracing.trace_in_network(name, values[name], network, batch_size)
    return settings


def serialize_value(value: Any, name: str = "") -> Any:
    """Returns the `value` of the setting `name` as JSON data."""
    if name == "train.callbacks":  # They are no part of the experiment.
        return None
    if isinstance(value, tuple):
        return list(value)
    is_plain = isinstance(value, bool | int | float | str | None)
    return value if is_plain else parts.record_part(value, name)


def build_identity(
    settings: Settings, data_fingerprint: str | None, parent: Settings | None
) -> Settings:
    """Returns the serialised `settings` that affect the result and are not at their default.

    Compare identities with `list_differences` rather than `==`, as records of one part vary.
    """
    identity = {
        name: value
        for name, value in settings.items()
        if SETTINGS[name].affects_result
        and value not in (None, serialize_value(SETTINGS[name].default))
    }
    if parent:
        identity[_PARENT_DIGEST] = parent["digest"]
    return identity | {DATA_FINGERPRINT: data_fingerprint}


def compute_hash(experiment: Settings) -> str:
    hashed = {n: parts.get_digests(v) if isinstance(v, dict) else v for n, v in experiment.items()}
    return hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()


def compute_short_hash(experiment: Settings) -> str:
    return compute_hash(experiment)[:8]


def format_setting_value(recorded: Any) -> str:
    if isinstance(recorded, list | tuple):  # An extended run has milestones such as 1/3.
        recorded = type(recorded)(float(f"{v:g}") if isinstance(v, float) else v for v in recorded)
    return parts.format_record(recorded) if isinstance(recorded, dict) else str(recorded)


def is_same_value(stored: Any, requested: Any) -> bool:
    """Compares two serialised values of one setting."""
    if isinstance(stored, dict) and isinstance(requested, dict):
        return parts.is_same_part(stored, requested)
    return stored == requested


def list_differences(stored: Settings, requested: Settings) -> list[str]:
    def format_value(name: str, experiment: Settings) -> object:
        value = experiment.get(name)
        if isinstance(value, dict):
            return f"{format_setting_value(value)} with digest {compute_short_hash({name: value})}"
        return SETTINGS[name].default if value is None and name in SETTINGS else value

    # For a TFDS data set or an archive, 0.4.0 stored the fingerprint only up to its hyphen.
    prefix = (requested.get(DATA_FINGERPRINT) or "").partition("-")[0]
    if prefix == stored.get(DATA_FINGERPRINT):
        requested = requested | {DATA_FINGERPRINT: prefix}
    return [
        f"{name}: stored {format_value(name, stored)}, requested {format_value(name, requested)}"
        for name in sorted({*stored, *requested})
        if not is_same_value(stored.get(name), requested.get(name))
    ]
