"""Arranges a report's rows by the value of one setting, in series that other settings define."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from resnets.config import naming
from resnets.config.schema import SETTINGS, Settings
from resnets.config.validation import get_value_type
from resnets.errors import ConfigError, RunError
from resnets.runs.table_formats import Columns
from resnets.runs.traits import get_traits
from resnets.studies.aggregation import Group
from resnets.studies.metric import Metric
from resnets.studies.summaries import Summary

_TRAIT_NAMES = {
    **dict.fromkeys(("data.name", "data.dir"), "data"),
    **dict.fromkeys(("train.init_from", "train.resume_from"), "parent"),
}
OTHER_DIFFERENCES = "The runs also differ in"
_MAX_NOTED_VALUES = 4
_MAX_PIVOT_WIDTH = 90  # In characters, at which a LaTeX table fills 5.5 inches.


def get_trait_name(setting: str) -> str:
    """Returns the trait that shows `setting`, or raises if rows cannot differ in it."""
    get_value_type(setting)  # It raises for an unknown name, and suggests one.
    if setting in _TRAIT_NAMES:
        return _TRAIT_NAMES[setting]
    if setting == "seed" or not (setting == "name" or SETTINGS[setting].affects_result):
        raise ConfigError(f"Runs that differ only in {setting} are pooled, so it cannot be swept.")
    return setting


def get_axis_label(setting: str) -> str:
    return naming.shorten_name(get_trait_name(setting))


def arrange_rows(
    groups: list[Group], rows: list[Summary], x: str, series_names: Sequence[str]
) -> tuple[list[Summary], list[str]]:
    """Returns the started `rows` with an "x" and a "series", ordered by both, and notes on them.

    `x` and `series_names` are traits. Rows are never averaged: if two would share a cell, a trait
    in which they differ is added to `series_names`.
    """
    started = [(group, row) for group, row in zip(groups, rows, strict=True) if group.record]
    if not started:
        raise RunError("No run has started, so there is nothing to sweep.")
    traits = [get_traits(g.record) | g.evaluate | {"seed": None} for g, _ in started if g.record]
    differing = naming.format_differing_traits(traits)
    texts = differing | {
        name: naming.format_values(name, [t.get(name) for t in traits])
        for name in (x, *series_names)
    }
    for name in x, *series_names:
        if all(t.get(name) is None for t in traits):
            choices = ", ".join(differing) or "nothing"
            raise ConfigError(f"No run has a value for {name}. The runs differ in {choices}.")
    added = _find_separating_traits(texts, [x, *series_names])
    names, notes = [*series_names, *added], []
    if added:
        notes.append(f"The series are also split by {', '.join(map(naming.shorten_name, added))}.")
    if others := [name for name in differing if name not in (x, *names)]:
        phrases = (f"{naming.shorten_name(n)} ({_list_values(texts[n])})" for n in others)
        notes.append(f"{OTHER_DIFFERENCES} {'; '.join(phrases)}.")

    cells: dict[tuple[str, str], Summary] = {}
    order = sorted(range(len(traits)), key=lambda i: [_rank(traits[i].get(n)) for n in (*names, x)])
    for index in order:
        value, row = traits[index].get(x), started[index][1]
        if not is_number(value):
            value = "unset" if value is None else texts[x][index]
        series = _format_series({n: texts[n][index] for n in names}, traits[index])
        kept = cells.setdefault((texts[x][index], series), row | {"x": value, "series": series})
        if kept["name"] != row["name"]:
            notes.append(
                f"Row {row['name']!r} has the settings of {kept['name']!r}, and is omitted."
            )
    if unstarted_count := len(rows) - len(started):
        notes.append(f"{unstarted_count} of the {len(rows)} rows have no readable run.")
    return list(cells.values()), notes


def _find_separating_traits(texts: dict[str, list[str]], names: list[str]) -> list[str]:
    """Adds traits greedily, so that one that merely accompanies another splits no series."""

    def count_cells(*extra_names: str) -> int:
        return len(set(zip(*(texts[name] for name in (*names, *extra_names)), strict=True)))

    added: list[str] = []
    while True:
        best = max(texts, key=lambda name: count_cells(*added, name))
        if count_cells(*added, best) == count_cells(*added):
            return added
        added.append(best)


def _format_series(texts: dict[str, str], traits: Settings) -> str:
    phrases = [naming.format_setting(n, t) for n, t in texts.items() if traits.get(n) is not None]
    return ", ".join(phrases or (naming.format_setting(name, "unset") for name in texts))


def _list_values(texts: list[str]) -> str:
    values = ["unset" if text == "None" else text for text in dict.fromkeys(texts)]
    return ", ".join(values) if len(values) <= _MAX_NOTED_VALUES else f"{len(values)} values"


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _rank(value: Any) -> tuple[Any, ...]:
    """Orders numbers and lists. Other values are equal, so a study's own order remains."""
    if isinstance(value, int | float | list):
        return 1, value
    return (0,) if value is None else (2,)


def list_x_values(rows: list[Summary]) -> list[Any]:
    values = dict.fromkeys(row["x"] for row in rows)
    return sorted(values, key=lambda value: _rank(None if value == "unset" else value))


def describe_cells(rows: list[Summary], metric: Metric) -> str:
    count = _find_common_count(rows)
    statistic = f"the mean ± standard deviation of {count} seeds" if count > 1 else "one seed"
    exception = ", unless n is given" if {row["count"] for row in rows} - {0, count} else ""
    return f"Each cell is {metric.label} at the last step: {statistic}{exception}."


def _find_common_count(rows: list[Summary]) -> int:
    """Returns the most frequent number of runs in a mean."""
    return Counter([row["count"] for row in rows if row["count"]] or [0]).most_common(1)[0][0]


def make_pivot(rows: list[Summary], x: str, metric: Metric) -> Columns:
    """Returns a line for each x value and a column for each series, transposed if too wide."""
    common_count, x_values = _find_common_count(rows), list_x_values(rows)
    cells: dict[str, dict[Any, str]] = {}
    for row in rows:
        states = Counter(run["state"] for run in row["runs"] if run["state"] != "done")
        remarks = [f"{count} {state}" for state, count in states.items()]
        if row["count"] and (remarks or row["count"] != common_count):
            remarks.insert(0, f"n={row['count']}")
        text = metric.format_spread(row["mean"], row["std"])
        if remarks:
            text = f"{text} ({', '.join(remarks)})" if text else ", ".join(remarks)
        cells.setdefault(row["series"] or metric.label, {})[row["x"]] = text
    label = get_axis_label(x)
    by_series = {name: [texts.get(v) or "–" for v in x_values] for name, texts in cells.items()}
    pivot = {label: list(map(str, x_values))} | by_series
    by_value = zip(x_values, zip(*by_series.values(), strict=True), strict=True)
    transposed = {"": list(cells)} | {f"{label} {value}": list(texts) for value, texts in by_value}
    return (
        pivot
        if _measure_width(pivot) <= max(_MAX_PIVOT_WIDTH, _measure_width(transposed))
        else transposed
    )


def _measure_width(columns: Columns) -> int:
    return sum(2 + max(map(len, [heading, *cells])) for heading, cells in columns.items())
