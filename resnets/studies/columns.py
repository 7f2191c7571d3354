"""Converts a report's rows to the columns of its tables and the records of its CSV file."""

from collections import Counter
from typing import Any

from resnets.console import format_duration
from resnets.runs.table_formats import Columns
from resnets.studies.metric import Metric
from resnets.studies.summaries import Summary

_MAX_BASELINE_LENGTH = 50
_NESTED_KEYS = ("interval", "trials", "runs", "settings")


def format_number(value: float | None, specification: str = ".2f") -> str:
    return "" if value is None else format(value, specification)


def _has_failed_search(row: Summary) -> bool:
    return {trial["state"] for trial in row["trials"]} == {"diverged"}


def _format_status(row: Summary) -> str:
    if _has_failed_search(row):
        return "no winner: every trial diverged"
    is_searching = row["trials"] and not row["chosen"]
    states = Counter(run["state"] for run in row["trials" if is_searching else "runs"])
    if set(states) == {"waiting"}:
        return "not run"
    counts = ", ".join(f"{count}/{states.total()} {state}" for state, count in states.items())
    return f"searching: {counts}" if is_searching else counts


def _format_row(row: Summary, baseline_label: str, metric: Metric) -> dict[str, str]:
    published, interval = row["published"], row["interval"]
    values = [
        metric.format_value(run["value"]) or ("diverged" if run["state"] == "diverged" else "-")
        for run in row["runs"]
    ]
    has_diverged = "diverged" in values or _has_failed_search(row)
    bounds = f" ({' to '.join(metric.format_value(x, '+') for x in interval)})" if interval else ""
    return {
        "row": row["name"],
        "published": published if isinstance(published, str) else format_number(published),
        "median": metric.format_value(row["median"]) or ("diverged" if has_diverged else ""),
        "mean ± sd": metric.format_spread(row["mean"], row["std"]),
        "by seed": " ".join(values) if set(values) != {"-"} else "",
        "top-5": format_number(row["top5_median"]),
        "PELU mean": format_number(row["pelu_mean"]),
        "PELU min": format_number(row["pelu_min"]),
        "difference": metric.format_value(row["difference"], "+") + bounds,
        "from": "" if row["difference"] is None else baseline_label,
        "training loss": format_number(row["train_loss"], ".3g"),
        "parameters": format_number(row["parameters"], ","),
        "time": "" if row["seconds"] is None else format_duration(row["seconds"]),
        "runs": _format_status(row),
    }


def make_columns(rows: list[Summary], metric: Metric) -> Columns:
    """Returns the columns that are not empty."""
    # A long name would widen a whole column, so such a baseline is given by its row number.
    labels = {
        row["name"]: row["name"] if len(row["name"]) <= _MAX_BASELINE_LENGTH else f"row {number}"
        for number, row in enumerate(rows, start=1)
    }
    cells = [_format_row(row, labels.get(row["baseline"], ""), metric) for row in rows]
    headings = {name: name for name in cells[0] if any(row[name] for row in cells)}
    if len(baselines := {row["from"] for row in cells} - {""}) == 1:
        headings["difference"] = f"difference from {baselines.pop()}"
        del headings["from"]
    return {heading: [row[name] for row in cells] for name, heading in headings.items()}


def make_records(rows: list[Summary], metric: str, is_comparable: bool) -> list[dict[str, Any]]:
    """Returns the rows unrounded, with one scalar for each column."""
    seeds = sorted({run["seed"] for row in rows for run in row["runs"]})
    records = []
    for row in rows:
        record = {name: v for name, v in row.items() if name not in _NESTED_KEYS}
        record["difference_low"], record["difference_high"] = row["interval"] or (None, None)
        record |= {f"seed{seed}": None for seed in seeds}
        for run in row["runs"]:
            record[f"seed{run['seed']}"] = run["state"] if run["value"] is None else run["value"]
        note = "" if is_comparable else "not comparable with the paper's"
        record |= {"runs": _format_status(row), "note": note, "metric": metric}
        records.append(record | row["settings"])
    return records
