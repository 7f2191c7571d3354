"""Plots the learning curves of several runs in one figure."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from resnets.config import naming
from resnets.config.shipped import locate_run
from resnets.errors import ConfigError
from resnets.plotting import Figure
from resnets.runs.figures import plot_curves
from resnets.runs.listing import find_runs
from resnets.runs.metric_writer import read_rows
from resnets.runs.pooling import Run, pool_seeds, select_plotted_runs
from resnets.runs.run_directory import RunDirectory
from resnets.runs.run_status import read_status
from resnets.runs.traits import get_traits


def compare_curves(runs: Any, title: str = "", metrics: Sequence[str] | None = None) -> Figure:
    """Plots learning curves, dashed for training and solid for testing.

    Runs that differ only in their seed share a curve: their median, in a band of their range.

    Args:
        runs: A run, a directory of runs, a result of `train` or `load`, or a list of these. They
            are labelled by their differences. In a dictionary, each key labels one curve, and the
            differences are appended to the title.
        title: The title of the figure.
        metrics: The logged names to plot, one a panel. Without a prefix, as in "error", a panel
            has every split. The default is the loss, the error and up to six of your own.

    Returns:
        A Matplotlib figure, 5.5 inches wide.

    Example:
        >>> resnets.compare_curves({"shipped": "resnet20"}).savefig("curves.pdf")
    """
    is_labelled = isinstance(runs, Mapping) and not _is_train_result(runs)
    pools: list[list[Run]] = []
    for label, source in runs.items() if is_labelled else [("", runs)]:
        found = pool_seeds(_read_runs(source))
        if is_labelled and len(found) != 1:
            raise ConfigError(f"{label!r} has {len(found)} experiments; expected the seeds of one.")
        pools += map(select_plotted_runs, found)
    if not pools:
        raise ConfigError("compare_curves expects run directories, in a list or a dictionary.")
    traits = [get_traits(pool[0].record) for pool in pools if pool[0].record]
    if any(len(pool) > 1 for pool in pools):
        traits = [values | {"seed": None} for values in traits]
    labels = list(map(str, runs)) if is_labelled else naming.make_labels(traits)
    if is_labelled and (differences := naming.describe_differences(traits)):
        title = f"{title}\nDifferences: {differences}".strip()
    logs = [[read_rows(run.path) for run in pool] for pool in pools]
    metrics = [metrics] if isinstance(metrics, str) else metrics
    return plot_curves(dict(zip(labels, logs, strict=True)), title, metrics)


def _is_train_result(value: Any) -> bool:
    return isinstance(value, Mapping) and {"workdir", "steps"} <= value.keys()


def _read_runs(source: Any) -> list[Run]:
    path = source["workdir"] if _is_train_result(source) else getattr(source, "workdir", source)
    if not isinstance(path, str | os.PathLike):
        if isinstance(source, Iterable) and not isinstance(source, Mapping):
            return [run for item in source for run in _read_runs(item)]
        raise ConfigError(f"compare_curves expects run directories, not {source!r:.80}.")
    directory = RunDirectory(locate_run(path))
    records = {} if directory.has_record() else find_runs(directory.path).records
    records = records or {directory.path: directory.read_record()}
    return [Run(r.settings["seed"], p, read_status(p, {}), r) for p, r in records.items()]
