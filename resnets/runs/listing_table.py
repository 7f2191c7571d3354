"""Formats the records of `load_runs` for a terminal, with the settings in which they differ."""

import os
from collections import Counter
from datetime import datetime
from typing import Any

from resnets.config import identity, naming
from resnets.config.schema import SETTINGS
from resnets.console import escape_unprintable
from resnets.runs.table_formats import format_columns

_MAX_SETTING_COLUMNS = 6
_PATH_SETTINGS = ("data.dir", "train.init_from", "train.resume_from")  # Their content matters.


def format_listing(runs: list[dict[str, Any]]) -> str:
    columns = {
        "path": [run["path"] for run in runs],
        "date": [f"{datetime.fromisoformat(r['date']).astimezone():%Y-%m-%d %H:%M}" for r in runs],
        "state": list(map(_format_state, runs)),
    }
    for name in "test_error", "validation_error", "ema_test_error":
        if any(run.get(name) is not None for run in runs):
            columns[name] = ["" if run[name] is None else f"{run[name]:.2f}" for run in runs]
    names = [n for n, setting in SETTINGS.items() if setting.affects_result or n in _PATH_SETTINGS]
    differing = naming.format_differing_traits([{n: run[n] for n in names} for run in runs])
    settings = {
        naming.shorten_name(name): [_format_setting(name, run[name]) for run in runs]
        for name in differing
    }
    if len(settings) <= _MAX_SETTING_COLUMNS:
        return format_columns(columns | settings)
    # More columns would not fit a terminal, so each run shows where it departs from most runs.
    common = {name: Counter(texts).most_common(1)[0][0] for name, texts in settings.items()}
    columns["settings"] = [
        _join_settings({n: texts[i] for n, texts in settings.items() if texts[i] != common[n]})
        for i in range(len(runs))
    ]
    footer = escape_unprintable(f"Unless shown: {_join_settings(common)}.")
    return "\n".join([format_columns(columns), "", *naming.wrap_label(footer, 100)])


def _format_setting(name: str, value: Any) -> str:
    if value and name in _PATH_SETTINGS:
        return min(value, os.path.relpath(value), key=len)
    return "-" if value is None else identity.format_setting_value(value)


def _join_settings(texts: dict[str, str]) -> str:
    return ", ".join(f"{name} {text}" for name, text in texts.items() if text != "-")


def _format_state(run: dict[str, Any]) -> str:
    if run["state"] in ("running", "stopped", "crashed"):
        return f"{run['state']} at {run['step']}/{run['train.steps']}"
    return run["state"]
