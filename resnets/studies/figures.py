"""Plots a report's learning curves, and a sweep."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from resnets import plotting
from resnets.plotting import Figure, get_colour
from resnets.runs.figures import BAND_CAPTION, format_step_axis, plot_median_curve
from resnets.runs.metric_writer import Row, read_rows
from resnets.studies import sweep
from resnets.studies.metric import Metric
from resnets.studies.summaries import Summary

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

_ROWS_PER_PANEL = 4  # The baseline is plotted in addition to these.
_MAX_PLOTTED_ROWS = 20  # They take about 11 inches.
_MARKERS = "osD^vPX"  # They tell the series apart in greyscale.


@plotting.apply_style
def plot_comparison(
    rows: list[Summary], plotted_runs: dict[str, list[Path]], metric: Metric, title: str
) -> Figure:
    """Plots the training loss beside `metric`, in one pair of panels for every few rows."""
    started = [row for row in rows if plotted_runs.get(row["name"])]
    if len(started) > _MAX_PLOTTED_ROWS:
        title += f"\nThese are the first {_MAX_PLOTTED_ROWS} of {len(started)} rows."
    rows = started[:_MAX_PLOTTED_ROWS]
    histories = {row["name"]: list(map(read_rows, plotted_runs[row["name"]])) for row in rows}
    if any(len(logs) > 1 for logs in histories.values()):
        title += f"\n{BAND_CAPTION}"
    colours = {name: get_colour(index) for index, name in enumerate(histories)}
    panels = _assign_panels(rows) or [[]]
    figure = Figure(plotting.WIDTH, 1.65 * len(panels) + 0.3, title)
    subfigures = figure.subfigures(len(panels), squeeze=False)[:, 0]
    for subfigure, names in zip(subfigures, panels, strict=True):
        curves = {colours[name]: histories[name] for name in names}
        loss_axes, metric_axes = subfigure.subplots(1, 2)
        _plot_panels(loss_axes, metric_axes, curves, metric)
        if names:
            handles = [Line2D([], [], color=colour) for colour in curves]
            figure.add_legend_below(handles, names, subfigure)
    return figure


def _assign_panels(rows: list[Summary]) -> list[list[str]]:
    """Returns the names in each panel, which starts with their baseline."""
    baselines, plotted = {row["baseline"] for row in rows}, {row["name"] for row in rows}
    names_by_baseline: dict[str | None, list[str]] = {}
    for row in rows:
        if row["name"] in baselines and not row["baseline"]:
            names_by_baseline.setdefault(row["name"], [])
        else:
            names_by_baseline.setdefault(row["baseline"], []).append(row["name"])
    panels = []
    for baseline, names in names_by_baseline.items():
        panel_count = math.ceil(len(names) / _ROWS_PER_PANEL) or 1
        size = math.ceil(len(names) / panel_count)
        shared = [baseline] if baseline and baseline in plotted else []
        panels += [shared + names[n * size : (n + 1) * size] for n in range(panel_count)]
    return panels


def _plot_panels(
    loss_axes: Axes, metric_axes: Axes, curves: dict[str, list[list[Row]]], metric: Metric
) -> None:
    name, final_values = "test_error" if metric.name == "train_loss" else metric.name, [0.0]
    for colour, logs in curves.items():
        plot_median_curve(loss_axes, logs, "train_loss", color=colour)
        final_values += plot_median_curve(metric_axes, logs, name, color=colour)[-1:]
    plotting.set_log_scale(loss_axes)
    format_step_axis(loss_axes, "training loss")
    format_step_axis(metric_axes, Metric(name).label)
    if Metric(name).is_error:
        # The first evaluations are near chance level, and would compress the rest of the axis.
        metric_axes.set_ylim(0, min(100, 3 * max(final_values)) or 100)


@plotting.apply_style
def plot_sweep(rows: list[Summary], x: str, metric: Metric, caveats: list[str]) -> Figure:
    """Plots each series' mean and standard deviation against the setting `x`, and each run."""
    captions = list(caveats)
    if any(row["count"] > 1 for row in rows):
        captions.append("Bars show the mean ± standard deviation, and dots the seeds.")
    diverged = [row for row in rows if any(run["state"] == "diverged" for run in row["runs"])]
    if diverged:
        captions.append("A cross at the top marks a diverged run, which is not in the mean.")
    figure = Figure(plotting.WIDTH, 2.7, "\n".join(captions))
    axes = figure.add_subplot(xlabel=sweep.get_axis_label(x))
    axes.set_ylabel(plotting.escape_text(metric.label))
    axes.grid(alpha=0.3)
    x_values = sweep.list_x_values(rows)
    is_numeric = all(map(sweep.is_number, x_values))
    names, handles = list(dict.fromkeys(row["series"] for row in rows)), []
    for index, name in enumerate(names):
        series, colour = [row for row in rows if row["series"] == name], get_colour(index)
        offset = 0.5 * ((index + 0.5) / len(names) - 0.5)  # Categories stand side by side.
        positions = [r["x"] if is_numeric else x_values.index(r["x"]) + offset for r in series]
        means, deviations = (np.array([row[k] for row in series], float) for k in ("mean", "std"))
        style: dict[str, Any] = {"marker": _MARKERS[index % len(_MARKERS)], "markersize": 3.5}
        style |= {"color": colour, "linestyle": "-" if is_numeric else ""}
        axes.errorbar(positions, means, deviations, capsize=2, elinewidth=0.8, **style)
        handles.append(Line2D([], [], **style))
        runs = [(p, run) for p, row in zip(positions, series, strict=True) for run in row["runs"]]
        points = np.array([(position, run["value"]) for position, run in runs], float)
        axes.plot(*points.T, ".", color=colour, alpha=0.5, markersize=4, markeredgewidth=0)
        if marks := [position for position, run in runs if run["state"] == "diverged"]:
            top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(marks, [1] * len(marks), "x", color=colour, markersize=5, **top)
    if is_numeric:
        _format_numeric_axis(axes, x_values)
    else:
        _format_category_axis(axes, list(map(str, x_values)))
    if any(names):
        figure.add_legend_below(handles, names)
    return figure


def _format_numeric_axis(axes: Axes, values: list[float]) -> None:
    """Uses a logarithmic scale for values that span a factor of 20, with room for a zero."""
    positive = [value for value in values if value > 0]
    if positive and values[0] >= 0 and positive[-1] >= 20 * positive[0]:
        if values[0]:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=positive[0], linscale=0.5)
    # The values are the ticks, unless their labels would overlap.
    positions = axes.xaxis.get_transform().transform(np.array(values, float))
    labels = [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
    half_widths = 0.008 * np.ptp(positions) * np.array(list(map(len, labels)))
    if (np.diff(positions) >= half_widths[:-1] + half_widths[1:]).all():
        axes.set_xticks(values, labels)
        axes.xaxis.set_minor_locator(NullLocator())


def _format_category_axis(axes: Axes, labels: list[str]) -> None:
    is_crowded = len(labels) * max(map(len, labels)) > 75
    texts = [plotting.escape_text(plotting.wrap_text(label, 30)) for label in labels]
    rotation: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(labels)), texts, **(rotation if is_crowded else {}))
    axes.set_xlim(-0.5, len(labels) - 0.5)
    axes.grid(False, axis="x")
