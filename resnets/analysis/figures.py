"""Plots gradient flow against depth, and against the length of the path."""

import math
from typing import Any

import numpy as np

from resnets import plotting
from resnets.plotting import Figure, find_stage_boundaries, get_colour, set_log_scale

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

type Rows = list[list[dict[str, Any]]]  # Each row has a network for each of its seeds.
_PANEL_HEIGHT, _MAX_MARKED_POINTS = 1.75, 30
# For each figure, each metric's panel title and axis label.
_PANELS = {
    "gradients": {
        "gradient_norm": ("Gradient at the unit's input", r"$\Vert\partial E/\partial x_l\Vert$"),
        "direct_norm": ("Direct term: shortcuts only", "norm"),
        "residual_norm": ("Residual term: at least one branch", "norm"),
        "weight_gradient_norm": ("Weight gradient", r"$\Vert\partial E/\partial W_l\Vert$"),
    },
    "signal": {
        "stream_rms": ("Output of the unit", "root mean square"),
        "branch_rms": ("Output of the branch", "root mean square"),
        "dead_share": ("Activations that are exactly zero", "fraction"),
        "dead_channel_share": ("Channels that are always zero", "fraction"),
        "cosine": ("Direct against residual term", "cosine"),
        "gate_mean": ("Value of the gate", "mean"),
    },
    "paths": {
        "path_shares": ("Share of the gradient at the first unit", "share"),
        "path_norms": ("Norm of that term", "norm"),
    },
    "removal": {"test_error_without": ("With one unit removed", "test error (%)")},
}
_NOTES = {
    "paths": "Grey: the share of all paths that have each length.",
    "removal": "Dashed: the complete network. Units that change shape are not removed.",
}


@plotting.apply_style
def plot_gradient_flow(by_label: dict[str, list[Any]], differences: str) -> dict[str, Figure]:
    """Returns the figures by name. A metric that no network has gets no panel."""
    figures, rows = {}, list(by_label.values())
    for name, panels in _PANELS.items():
        metrics = [m for m in panels if any(np.isfinite(_get_values(row, m)).any() for row in rows)]
        if not metrics:
            continue
        row_count, column_count = math.ceil(len(metrics) / 2), min(2, len(metrics))
        title = _format_title(rows, name, differences)
        figure = figures[name] = Figure(plotting.WIDTH, 0.2 + _PANEL_HEIGHT * row_count, title)
        for number, metric in enumerate(metrics, start=1):
            panel_title, label = panels[metric]
            axes = figure.add_subplot(
                row_count, column_count, number, title=panel_title, ylabel=label
            )
            (_plot_by_length if name == "paths" else _plot_by_unit)(axes, rows, metric)
            axes.grid(alpha=0.25, axis="y")
        if len(rows) > 1:
            handles = [Line2D([], [], **_get_line_style(index)) for index in range(len(rows))]
            figure.add_legend_below(handles, list(by_label))
    return figures


def _get_values(row: list[dict[str, Any]], metric: str) -> np.ndarray:
    """Returns an array of shape (seeds, units or path lengths), with NaN for null."""
    return np.array(
        [n.get(metric) or [unit.get(metric) for unit in n["units"]] for n in row], float
    )


def _format_percentage(fraction: float, _: float) -> str:
    return f"{round(100 * fraction, 6):g}%"


def _make_integer_locator() -> MaxNLocator:
    return MaxNLocator(6, integer=True, steps=[1, 2, 5, 10])


def _get_line_style(index: int) -> dict[str, Any]:
    width = max(0.9, 1.7 - 0.3 * index)  # An earlier line stays visible under an identical one.
    dashes = ("-", "--", "-.")[index // 7 % 3]
    return {"color": get_colour(index), "linestyle": dashes, "linewidth": width}


def _plot_by_unit(axes: Axes, rows: Rows, metric: str) -> None:
    stages = [[unit["stage"] for unit in row[0]["units"]] for row in rows]
    is_same_depth = len(set(map(len, stages))) == 1
    positions = [
        np.arange(1, len(units) + 1) if is_same_depth else np.linspace(0, 1, len(units))
        for units in stages
    ]
    _plot_rows(axes, rows, metric, positions)
    if metric == "test_error_without":
        for index, row in enumerate(rows):
            error = float(np.median([network["test_error"] for network in row]))
            axes.axhline(error, color=get_colour(index), linestyle="--", linewidth=0.8)
    if metric.endswith("share"):
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(_format_percentage)
    elif metric in ("gate_mean", "test_error_without"):
        axes.set_ylim(min(0, axes.get_ylim()[0]), 1.1 * axes.get_ylim()[1])
    if not is_same_depth:
        axes.set(xlabel="position, from first unit (0) to last (1)", xlim=(-0.02, 1.02))
        return
    is_same_layout = all(units == stages[0] for units in stages)
    boundaries = find_stage_boundaries(stages[0]) if is_same_layout else []
    for boundary in boundaries:
        axes.axvline(boundary, color="0.5", linewidth=0.6, linestyle=":", zorder=0)
    axes.set_xlabel("unit (dots separate the stages)" if boundaries else "unit")
    axes.set_xlim(0.5, len(stages[0]) + 0.5)
    axes.xaxis.set_major_locator(_make_integer_locator())


def _plot_by_length(axes: Axes, rows: Rows, metric: str) -> None:
    """A network of n units has C(n, k) paths through k branches (Veit et al. 2016)."""
    unit_counts = [len(row[0]["units"]) for row in rows]
    _plot_rows(axes, rows, metric, [np.arange(count + 1) for count in unit_counts])
    if metric == "path_shares":
        for count in set(unit_counts):
            shares = [math.comb(count, length) / 2**count for length in range(count + 1)]
            axes.fill_between(range(count + 1), shares, color="0.5", alpha=0.25, lw=0, zorder=0)
        axes.yaxis.set_major_formatter(_format_percentage)
    axes.set_xlabel("path length, in branches crossed")
    axes.xaxis.set_major_locator(_make_integer_locator())


def _plot_rows(axes: Axes, rows: Rows, metric: str, positions: list[np.ndarray]) -> None:
    """Plots each row's median over its seeds, in a band of their range."""
    is_logarithmic, zero_positions = metric.endswith(("_norm", "_norms", "_rms")), {}
    for index, (row, x) in enumerate(zip(rows, positions, strict=True)):
        summary = np.quantile(_get_values(row, metric), [0, 0.5, 1], axis=0)
        if is_logarithmic:
            if (summary[1] == 0).any():
                zero_positions[index] = x[summary[1] == 0]
            summary[summary == 0] = np.nan
        low, median, high = summary
        # A point between two gaps has no line, and only a marker shows it.
        is_sparse = np.isfinite(median).sum() <= _MAX_MARKED_POINTS
        marker = "o" if is_sparse or metric == "test_error_without" else ""
        axes.plot(x, median, marker=marker, markersize=2.2, **_get_line_style(index))
        if len(row) > 1:
            axes.fill_between(x, low, high, color=get_colour(index), alpha=0.2, linewidth=0)
    if is_logarithmic:
        _set_log_axis(
            axes, np.concatenate([_get_values(r, metric).ravel() for r in rows]), zero_positions
        )


def _set_log_axis(axes: Axes, values: np.ndarray, zero_positions: dict[int, np.ndarray]) -> None:
    """A logarithmic axis has no zero, so each row's zeros are marked in a line below it."""
    values = values[values > 0]
    low, high = np.log10((values.min(), values.max()) if values.size else (1, 1))
    margin = max(0.05 * (high - low), (1.2 - (high - low)) / 2)
    low, high = low - margin, high + margin
    if zero_positions:
        rows_height = 0.04 * len(zero_positions)
        low -= (0.13 + rows_height) * (high - low)
        label_style: dict[str, Any] = {
            "fontsize": "small",
            "color": "0.3",
            "transform": axes.transAxes,
        }
        axes.text(0.02, 0.04 + rows_height, "× exactly zero", **label_style)
    axes.set_ylim(10 ** max(low, -307), 10 ** min(high, 307))
    set_log_scale(axes)
    if high - low > 12:  # Matplotlib would choose exponents such as 28 and 59.
        exponents = _make_integer_locator().tick_values(low, high)
        axes.set_yticks([10.0**e for e in exponents if max(low, -307) <= e <= min(high, 307)])
    for line, (index, x) in enumerate(zero_positions.items()):
        y, transform = np.full(len(x), 0.03 + 0.04 * line), axes.get_xaxis_transform()
        axes.plot(x, y, "x", markersize=2.5, mew=0.6, color=get_colour(index), transform=transform)


def _format_title(rows: Rows, figure_name: str, differences: str) -> str:
    # A model's title is "name (trait, trait)". The legend shows the traits that differ.
    networks = [row[0] for row in rows]
    titles = [network["model"].removesuffix(")").partition(" (") for network in networks]
    heading = ", ".join(dict.fromkeys(name for name, _, _ in titles))
    traits = [text.split(", ") for _, _, text in titles]
    if common := ", ".join(trait for trait in traits[0] if all(trait in t for t in traits)):
        heading += f" ({common})"
    first = networks[0]
    if all(network["step"] == first["step"] for network in networks):
        heading += f" at step {first['step']:,}" if first["step"] else " at initialisation"
    lines = [heading, _NOTES.get(figure_name)]
    if figure_name != "removal":
        data = " and ".join(dict.fromkeys(network["data"] for network in networks))
        lines.insert(
            1, f"{first['images']} images, {data}; any BN uses {first['bn_statistics']} statistics"
        )
    if (seed_counts := sorted({len(row) for row in rows})) != [1]:
        lines.append(
            f"Lines and bands: the median and range of {' or '.join(map(str, seed_counts))} seeds."
        )
    lines.append(differences and f"Differences: {differences}")
    return "\n".join(filter(None, lines))
