"""Collects every property in which two runs can differ, for `config.naming` to label."""

import re
from pathlib import Path

from resnets.config import identity
from resnets.config.naming import Digested
from resnets.config.schema import SETTINGS, Settings
from resnets.errors import RunError
from resnets.runs.run_directory import RunDirectory, RunRecord


def get_settings(record: RunRecord) -> Settings:
    """Returns every setting, also those added since the run, and the precision that it used."""
    values: Settings = {}
    for name, setting in SETTINGS.items():
        if name in record.settings:
            values[name] = record.settings[name]
        else:
            is_active = not setting.condition or setting.condition.is_met(values)
            values[name] = identity.serialize_value(setting.default) if is_active else None
    return values | {"train.precision": record.precision}


def get_traits(record: RunRecord, step: int | None = None) -> Settings:
    """Returns the traits of the checkpoint at `step`, which defaults to the run's last."""
    settings = get_settings(record)
    traits = {n: v for n, v in settings.items() if n == "name" or SETTINGS[n].affects_result}
    data_name, data_directory = traits.pop("data.name"), settings["data.dir"]
    data_text = f"{data_name} in {Path(data_directory).name}" if data_directory else data_name
    traits["data"] = Digested(data_text, f"{record.data_fingerprint} {data_name}")
    if step is not None:
        traits["step"] = step
    if parent := record.parent:
        text = shorten_run_path(parent["source"])
        if record.resumed_step:  # Each seed has its own parent, and all have the same trait.
            text = f"{text.partition('/')[0]} resumed at step {parent['step']}"
            traits["parent"] = Digested(text, f"{parent['experiment']}@{parent['step']}")
        else:
            text += f" at step {parent['step']}" if parent.get("step") else ""
            text += f" ({format_total_steps(record, step)} steps in total)"
            traits["parent"] = Digested(text, parent["digest"])
    return traits


def shorten_run_path(source: str) -> str:
    """Returns a run's name, which in a study includes its row. A paper must show no user's path."""
    path = Path(source)
    return "/".join(path.parts[-2 if re.fullmatch(r"seed\d+", path.name) else -1 :])


def count_total_steps(record: RunRecord, step: int | None = None) -> tuple[int, bool]:
    """Returns the steps of a run and all its ancestors, and whether that count is complete.

    It is a lower bound if an ancestor has imported weights or is no longer at its path.
    """
    total, visited = record.settings["train.steps"] if step is None else step, set()
    while record.data_fingerprint and record.parent:
        source = record.parent["source"]
        if source in visited:  # An ancestor was replaced by one of its descendants.
            return total, False
        visited.add(source)
        # The train.steps of a resumed run include its parent's.
        total += record.parent["step"] - record.resumed_step
        try:
            record = RunDirectory(source).read_record()
        except RunError:
            return total, False
    return total, bool(record.data_fingerprint)


def format_total_steps(record: RunRecord, step: int | None = None) -> str:
    total, is_complete = count_total_steps(record, step)
    return str(total) if is_complete else f"{total} or more"
