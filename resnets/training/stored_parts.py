"""Finds the user-defined parts of a stored run in the config or study that the user passes."""

import itertools
from typing import Any

from resnets import console
from resnets.config import identity, parts
from resnets.config.loader import ConfigOrName, restore_config, restore_parts
from resnets.config.resolver import is_needed_for_inference
from resnets.config.schema import Config, Settings, flatten, unflatten
from resnets.config.study import Study, collect_configs
from resnets.errors import RunError
from resnets.runs.run_directory import RunDirectory

type ConfigSource = ConfigOrName | Study | list[ConfigOrName | Study] | None


def match_stored_parts(
    settings: Settings, source: ConfigSource, run_directory: RunDirectory
) -> tuple[Config, Settings]:
    """Returns the stored config with the parts from `source`, and its "model." records."""
    sources = source if isinstance(source, list) else [] if source is None else [source]
    offers = [flatten(config) for one in sources for config in collect_configs(one)]
    records = {name: value for name, value in settings.items() if isinstance(value, dict)}
    candidates = [_find_parts(name, records[name], offers, run_directory) for name in records]
    for selected in itertools.product(*candidates):
        config = restore_config(settings | dict(zip(records, selected, strict=True)))
        model_settings = identity.serialize_settings(config, "model.")
        expected = {name: records[name] for name in records.keys() & model_settings.keys()}
        if not (
            changes := identity.list_differences(expected, {n: model_settings[n] for n in expected})
        ):
            if warning := parts.format_unverified(expected, run_directory.path):
                console.log_warning(warning)
            return unflatten(flatten(config), origins={}), model_settings
    raise RunError(f"{run_directory.path} was trained with another part. {changes[0]}.")


def _find_parts(
    name: str, stored: Settings, offers: list[Settings], run_directory: RunDirectory
) -> list[Any]:
    """Returns the values of `name` in `offers` that match `stored` on the reference shapes."""
    if not isinstance(placeholder := restore_parts({name: stored})[name], parts.MissingPart):
        return [placeholder]
    offered = {id(part): part for offer in offers if callable(part := offer.get(name))}.values()
    records = [(part, identity.serialize_value(part, name)) for part in offered]
    matches = [part for part, record in records if parts.is_same_part(stored, record)]
    if not is_needed_for_inference(name):
        return [*matches[:1], placeholder]
    if matches:
        return matches
    for _, record in records:
        if record["part"] == stored["part"]:
            (difference,) = identity.list_differences({name: stored}, {name: record})
            raise RunError(
                f"{run_directory.path} was trained with another {stored['part']}. {difference}."
            )
    raise RunError(
        f"{run_directory.path} uses your own {name}, {stored['part']}. Pass the config or study "
        "that sets it: --config=FILE, or config=... in Python."
    )
