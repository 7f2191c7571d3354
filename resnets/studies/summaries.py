"""Computes a report's statistics over the seeds of a row."""

import math
import statistics
import warnings
from collections.abc import Sequence
from typing import Any

import scipy

from resnets.config import identity, naming
from resnets.config.schema import Settings
from resnets.runs.metric_writer import Row, read_rows
from resnets.runs.run_directory import RunDirectory
from resnets.runs.traits import count_total_steps, get_settings
from resnets.studies.aggregation import Group
from resnets.studies.metric import Metric

Summary = dict[str, Any]


def summarize_group(
    group: Group, baseline: Group | None, metric: Metric, per_epoch: bool
) -> Summary:
    """Returns one of a report's "rows"."""
    values, record = _list_values(group, metric), group.record
    finite_values = list(filter(math.isfinite, values))
    done = [run for run in group.runs if run.status.state == "done"]
    scores = [run.status.scores for run in done]
    times = [
        RunDirectory(r.path).read_elapsed_seconds(r.status.scores.get("steps", 0)) for r in done
    ]
    parameter_counts = [run.status.scores.get("parameters") for run in group.runs]
    has_top5 = metric.is_default and scores and "test_top5_error" in scores[0]
    top5_errors = _list_values(group, Metric("test_top5_error")) if has_top5 else []
    pelu = (
        per_epoch
        and metric.is_default
        and compute_pelu_errors([read_rows(run.path) for run in done])
    )
    difference, interval = _compare_means(group, baseline, metric) if baseline else (None, None)
    traits = [traits for g in (group, baseline) if g and (traits := g.traits)]
    return {
        "name": group.name,
        "published": group.published if metric.is_default else None,
        "median": _compute_median(values if metric.is_minimized else finite_values),
        "mean": statistics.fmean(finite_values) if finite_values else None,
        "std": statistics.stdev(finite_values) if len(finite_values) > 1 else None,
        "top5_median": _compute_median(top5_errors),
        "pelu_mean": pelu[0] if pelu else None,
        "pelu_min": pelu[1] if pelu else None,
        "baseline": baseline and baseline.name,
        "difference": difference,
        "interval": interval,
        "differs_in": naming.describe_differences(traits) or None,
        "parent": record.parent["source"] if record and record.parent else None,
        "total_steps": count_total_steps(record)[0] if record else None,
        "count": len(finite_values),
        "train_loss": _compute_median([score.get("train_loss") for score in scores]),
        "parameters": next(filter(None, parameter_counts), None),
        "seconds": _compute_median([seconds for seconds in times if seconds is not None]),
        "chosen": group.chosen,
        "trials": [
            {
                "values": label,
                "state": status.state,
                "validation_error": status.scores.get("validation_error"),
            }
            for label, status in group.trials.items()
        ],
        "runs": [
            {
                "seed": run.seed,
                "state": run.status.state,
                "test_error": run.status.scores.get("test_error"),
                "value": metric.get_value(run),
                "workdir": str(run.path) if run.record else None,
            }
            for run in group.runs
        ],
    }


def get_shared_settings(group: Group) -> Settings:
    """Returns the settings of the row's runs. A setting in which they differ is None."""
    if not (settings := [get_settings(run.record) for run in group.runs if run.record]):
        return {}
    first, *others = settings
    shared = {
        name: value if all(identity.is_same_value(value, o[name]) for o in others) else None
        for name, value in first.items()
        if name not in ("name", "seed")
    }
    return shared | group.evaluate


def _list_values(group: Group, metric: Metric) -> list[float]:
    """Returns the values of the finished runs, with infinity for each that diverged."""
    values = [math.inf if r.status.state == "diverged" else metric.get_value(r) for r in group.runs]
    return [value for value in values if value is not None]


def _compute_median(values: list[Any]) -> float | None:
    """Returns None if a value is missing, or if the median is a diverged run's infinite error."""
    median = statistics.median(values) if values and None not in values else math.inf
    return median if math.isfinite(median) else None


def _compare_means(
    group: Group, baseline: Group, metric: Metric
) -> tuple[float | None, list[float] | None]:
    """Returns the difference of the means, and its 95% interval (Welch 1947, Eq. 28)."""
    first, second = _list_values(group, metric), _list_values(baseline, metric)
    if not (first and second) or math.inf in first + second:
        return None, None
    difference = statistics.fmean(first) - statistics.fmean(second)
    has_variance = min(len(first), len(second)) > 1 and max(len({*first}), len({*second})) > 1
    if not has_variance or group.runs == baseline.runs:  # Shared runs are not independent samples.
        return difference, None
    # SciPy warns of cancellation if one sample is constant, although the interval is valid.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        interval = scipy.stats.ttest_ind(first, second, equal_var=False).confidence_interval(0.95)
    return difference, list(map(float, interval))


def compute_pelu_errors(histories: Sequence[list[Row]]) -> tuple[float, float] | None:
    """Returns the mean of the last five epochs' median test errors, and the minimum of all.

    This follows PELU's show_results.py. The result is None unless every run logged every epoch.
    """
    curves = []
    for history in histories:
        errors = {row["epoch"]: row["test_error"] for row in history if "test_error" in row}
        epochs = range(1, round(max(errors, default=0)) + 1)
        nearest = {n: min(errors, key=lambda logged: abs(logged - n)) for n in epochs}
        if not nearest or any(abs(logged - n) > 0.51 for n, logged in nearest.items()):
            return None
        curves.append([errors[logged] for logged in nearest.values()])
    if len(set(map(len, curves))) != 1:
        return None
    medians = list(map(statistics.median, zip(*curves, strict=True)))
    return statistics.fmean(medians[-5:]), min(medians)
