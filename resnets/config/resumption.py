"""The settings that a run takes from the run that train.resume_from names."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from resnets.config.schema import INITIAL_VALUES, Origin
from resnets.config.settings import Settings
from resnets.config.shipped import locate_run
from resnets.config.stored_config import read_stored_config
from resnets.errors import ConfigError, RunError


def split_checkpoint_reference(reference: str) -> tuple[str, int | None]:
    """Returns the absolute path and the step of "RUN@STEP". An existing path is never split."""
    step = None
    match = re.fullmatch(r"(.+)@([0-9]+)", reference, re.DOTALL)
    if match and not os.path.exists(os.path.expanduser(reference)):
        reference, step = match[1], int(match[2])
    return str(Path(locate_run(reference)).expanduser().absolute()), step


def resolve_resumption(values: Settings, origins: Mapping[str, Origin]) -> None:
    """Updates `values` for train.resume_from. The settings of a stored run stay as they are."""
    if not (reference := values["train.resume_from"]):
        return
    if "train.resume_from" not in origins and values["train.init_from"]:
        values["train.resume_from"] = None
        return
    path, step = split_checkpoint_reference(reference)
    values["train.resume_from"] = path if step is None else f"{path}@{step}"
    init_from, values["train.init_from"] = values["train.init_from"], None
    if origins.keys().isdisjoint(("train.resume_from", "train.steps", "train.epochs")):
        return
    try:
        stored = read_stored_config(Path(path))
    except RunError:  # Training reports it, unless the run has its own checkpoint already.
        return
    parent = INITIAL_VALUES | stored["settings"]  # An older run lacks the newer settings.
    if init_from not in (None, parent["train.init_from"]) and "train.init_from" in origins:
        raise ConfigError(
            f"train.init_from={init_from} and train.resume_from={reference} are both set. "
            "Set one of them to None."
        )
    if "train.resume_from" in origins and "seed" not in origins:  # It determines the data order.
        values["seed"] = parent["seed"]
    if step is None:
        names = (entry.name for entry in Path(path).glob("checkpoints/*"))
        step = max(map(int, filter(str.isdecimal, names)), default=0)
    values["train.keep_steps"] = tuple(n for n in values["train.keep_steps"] if n >= step)
    requested, steps = list(values["train.milestones"] or ()), values["train.steps"] or 0
    if requested and steps > step:
        unchanged = [parent["train.milestones"], (stored.get("parent") or {}).get("milestones")]
        if "train.milestones" not in origins and parent["train.milestones"] and requested[0]:
            # Those of a stored extension were rescaled for its train.steps, which they imply.
            first_drop_step = round(parent["train.milestones"][0] * parent["train.steps"])
            stored_steps = max(1, round(first_drop_step / requested[0]))
            unchanged.append(_rescale_milestones(parent, step, stored_steps))
        if requested in unchanged:
            values["train.milestones"] = tuple(_rescale_milestones(parent, step, steps))


def _rescale_milestones(parent: Settings, step: int, total_steps: int) -> list[float]:
    """Milestones are fractions of the run, so a longer run would undo the drops before `step`."""
    milestones = []
    for fraction in parent["train.milestones"] or ():
        drop_step = round(fraction * parent["train.steps"])
        is_moved = 0 < drop_step < step and total_steps != parent["train.steps"]
        milestones.append(drop_step / total_steps if is_moved else fraction)
    return sorted(milestones)
