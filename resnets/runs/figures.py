"""Draws a run's figures from its logged rows."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from resnets import plotting
from resnets.errors import ConfigError
from resnets.plotting import Figure, find_stage_boundaries, get_colour

from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

Rows = list[dict[str, Any]]

BAND_CAPTION = "Lines are medians over seeds, and bands span all seeds."
# The style of each prefix of a logged name. Training is dashed, as in the papers.
_STYLES: dict[str, dict[str, Any]] = {
    "train_": {"linestyle": "--", "linewidth": 0.9},
    "test_": {},
    "validation_": {"linestyle": ":"},
    "ema_test_": {"linestyle": "-."},
    "ema_validation_": {"linestyle": (0, (3, 1, 1, 1, 1, 1))},
    "": {},
}
_AXIS_LABELS = {"loss": "cross-entropy", "error": "error (%)", "top5_error": "top-5 error (%)"}
_NOT_PLOTTED = ("step", "epoch", "learning_rate", "top5_error")  # Unless they are requested.
_MAX_PANELS = 8


def plot_run_figures(rows: Rows, title: str, stages: list[int]) -> dict[str, Figure]:
    """Returns the figures for which `rows` has values. `stages` has the stage of each unit."""
    figures = {}
    if any("train_loss" in row for row in rows):
        figures["curves"] = plot_curves({"": [rows]}, title)
    if with_scalars := [row for row in rows if "activations" in row]:
        figures["activations"] = _plot_activations(with_scalars, title)
    if with_gradients := [row for row in rows if "gradients" in row]:
        figures["gradients"] = _plot_gradients(with_gradients, title, stages)
    return figures


def render_run_figures(rows: Rows, title: str, stages: list[int]) -> dict[str, bytes]:
    """Returns PNGs by file name."""
    figures = plot_run_figures(rows, title, stages)
    return {f"{name}.png": figure.render("png") for name, figure in figures.items()}


def plot_median_curve(axes: Axes, logs: Sequence[Rows], name: str, **style: Any) -> list[float]:
    """Plots the median of the seeds' `logs` within a band of their range, and returns it.

    Only the steps that all seeds logged are used, so that the curve always covers the same seeds.
    """
    curves = [{row["step"]: row[name] for row in log if _is_number(row.get(name))} for log in logs]
    if not (curves := [curve for curve in curves if curve]):
        return []
    steps = sorted(set(curves[0]).intersection(*curves[1:]))
    values = np.array([[curve[step] for step in steps] for curve in curves], float)
    medians = np.median(values, axis=0)
    axes.plot(steps, medians, marker="." if len(steps) < 3 else "", **style)
    if len(curves) > 1:
        band_style = {"color": style["color"], "alpha": 0.2, "linewidth": 3 * (len(steps) == 1)}
        axes.fill_between(steps, values.min(axis=0), values.max(axis=0), **band_style)
    return medians.tolist()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def format_step_axis(axes: Axes, y_label: str) -> None:
    axes.set(xlabel="step", ylabel=plotting.escape_text(y_label), xlim=(0, None))
    axes.locator_params("x", nbins=4, integer=True)  # More would overlap from 10,000 steps on.
    axes.grid(alpha=0.3)


def _select_metrics(rows: Rows, requested: Sequence[str] | None) -> list[str]:
    """Returns what each panel shows: a logged name, or one without its prefix, such as "error"."""
    names = dict.fromkeys(name for row in rows for name, value in row.items() if _is_number(value))
    metrics = dict.fromkeys(re.sub(f"^({'|'.join(_STYLES)})", "", name) for name in names)
    if not requested:
        extra = [name for name in metrics if name not in ("loss", "error", *_NOT_PLOTTED)]
        return ["loss", "error", *extra][:_MAX_PANELS]
    if unknown := [name for name in requested if name not in metrics | names]:
        raise ConfigError(f"No run logged {unknown[0]!r}; expected one of {list(metrics)}.")
    return list(requested)


@plotting.apply_style
def plot_curves(
    runs: Mapping[str, Sequence[Rows]], title: str, metrics: Sequence[str] | None = None
) -> Figure:
    """Plots the logs of each label's seeds, with a colour per label, or per split for one label."""
    all_logs = [log for logs in runs.values() for log in logs]
    metrics = _select_metrics([row for log in all_logs for row in log], metrics)
    if len(all_logs) > len(runs):
        title = f"{title}\n{BAND_CAPTION}".strip()
    column_count, row_count = min(2, len(metrics)), (len(metrics) + 1) // 2
    figure, split_handles = Figure(plotting.WIDTH, 0.4 + 1.8 * row_count, title), {}
    for number, metric in enumerate(metrics, start=1):
        axes = figure.add_subplot(row_count, column_count, number)
        for run_index, logs in enumerate(runs.values()):
            for split_index, (prefix, style) in enumerate(_STYLES.items()):
                colour = get_colour(split_index if len(runs) == 1 and prefix else run_index)
                if plot_median_curve(axes, logs, prefix + metric, color=colour, **style) and prefix:
                    handle = Line2D([], [], color=colour if len(runs) == 1 else "0.3", **style)
                    split_handles[prefix.replace("_", " ").strip()] = handle
        format_step_axis(axes, _AXIS_LABELS.get(metric, metric))
        if metric == "loss":
            _scale_loss_axis(axes, all_logs)
        elif metric in _AXIS_LABELS:
            axes.set_ylim(0, None)
    if split_handles:
        axes = figure.axes[metrics.index("error") if "error" in metrics else 0]
        axes.legend(split_handles.values(), list(split_handles), frameon=False)
    if len(runs) > 1:
        run_handles = [Line2D([], [], color=get_colour(index)) for index in range(len(runs))]
        figure.add_legend_below(run_handles, list(runs))
    return figure


def _scale_loss_axis(axes: Axes, logs: Sequence[Rows]) -> None:
    # Early in a run, stale BN statistics can give a test loss that would flatten every curve.
    losses = [row.get("train_loss") or 0 for rows in logs for row in rows]
    last_losses = [rows[-1].get("test_loss") or 0 for rows in logs if rows]
    if (top := min(axes.dataLim.ymax, 3 * max([*losses, *last_losses, 1]))) > 0:
        axes.set_ylim(axes.dataLim.minposy / 1.15, top * 1.15)
    plotting.set_log_scale(axes)


@plotting.apply_style
def _plot_activations(rows: Rows, title: str) -> Figure:
    """Plots each learned scalar against depth, at up to three steps that include the last."""
    names = list(rows[-1]["activations"])
    sampled_rows = rows[:: -max(1, -(-len(rows) // 3))][::-1]
    colours = ("#E69F00", "#56B4E9", "#000000")[-len(sampled_rows) :]
    figure = Figure(plotting.WIDTH, 2.2, title)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for row, colour in zip(sampled_rows, colours, strict=True):
            values = row["activations"][name]
            layer_numbers = range(1, len(values) + 1)
            axes.plot(layer_numbers, values, ".-", color=colour, label=f"step {row['step']:,}")
        axes.set(xlabel="activation layer, from the input", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    figure.add_legend_below(*axes.get_legend_handles_labels())
    return figure


@plotting.apply_style
def _plot_gradients(rows: Rows, title: str, stages: list[int]) -> Figure:
    """Plots norms by depth and step. A column spans the steps that are nearest to its record."""
    figure = Figure(plotting.WIDTH, 2.3, title)
    panels = {"gradient_norm": "at the unit's input", "weight_gradient_norm": "on its weights"}
    steps, units = np.array([row["step"] for row in rows]), np.arange(len(stages) + 1) + 0.5
    edges = [steps[0], *(steps[:-1] + steps[1:]) / 2, max(steps[-1], steps[0] + 1)]
    for axes, (name, location) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        norms = np.array([row["gradients"][name] for row in rows], float).T
        if (norms > 0).any():
            mesh = axes.pcolormesh(edges, units, norms, norm=LogNorm(), cmap="viridis")
            mesh.set_rasterized(True)  # A PDF viewer would show seams between the cells.
            figure.colorbar(mesh, label="norm")
        for boundary in find_stage_boundaries(stages):
            axes.axhline(boundary, color="white", linewidth=0.8, linestyle=":")
        axes.set(xlabel="step", ylabel="unit, from the input")
        axes.set_title(f"Gradient {location}")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.locator_params("x", nbins=3)
    return figure
