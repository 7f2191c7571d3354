"""Draws the figures of `evaluate --out`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from resnets.plotting import WIDTH, Figure, apply_style, escape_text, get_colour

_COLUMN_COUNT = 6


def _format_class(name: str, length: int = 20) -> str:
    """ImageNet's names list synonyms after a comma."""
    name = " ".join((name.partition(", ")[0] if len(name) > length else name).split())
    return escape_text(name if len(name) <= length else f"{name[: length - 1]}…")


@apply_style
def plot_class_errors(
    records: Sequence[dict[str, Any]], class_count: int, total_error: float, title: str
) -> Figure:
    """`records` are rows of classes.csv, from the highest error down."""
    if len(records) < class_count:
        title += f"\nThe {len(records)} classes of {class_count:,} with the highest error"
    figure = Figure(WIDTH, 0.6 + 0.16 * len(records), title)
    axes = figure.subplots()
    bars = axes.barh(range(len(records)), [r["error"] for r in records], color=get_colour(0))
    line = axes.axvline(total_error, color=get_colour(1), linestyle="--", zorder=2)
    counts = [f"{record['mistakes']:,} of {record['examples']:,}" for record in records]
    axes.bar_label(bars, counts, padding=3, size=7, bbox={"color": "white", "pad": 0.5})
    axes.set_yticks(range(len(records)), [_format_class(record["name"]) for record in records])
    right = 1.22 * records[0]["error"] or 1
    axes.set(xlabel="error (%)", xlim=(0, right), ylim=(len(records) - 0.4, -0.6))
    axes.set_xticks([tick for tick in axes.get_xticks() if tick <= min(right, 100)])
    figure.add_legend_below([line], [f"all classes: {total_error:.2f}%"])
    return figure


@apply_style
def plot_confusion_matrix(
    counts: np.ndarray, names: Sequence[str], class_count: int, title: str
) -> Figure:
    """Only the mistakes are shaded, as the diagonal would otherwise take the whole scale."""
    if len(names) < class_count:
        title += f"\nThe {len(names)} classes of {class_count:,} that are most often confused"
    figure = Figure(WIDTH, min(5.0, 1.3 + 0.28 * len(names)), title)
    axes = figure.subplots()
    mistakes = np.ma.masked_where(np.eye(len(names), dtype=bool), counts)
    peak = max(1, mistakes.filled(0).max())
    axes.set_facecolor("0.88")
    axes.pcolormesh(mistakes, cmap="Blues", vmin=0, vmax=peak)
    size = 7 if len(names) <= 12 else 6
    for row, column in np.argwhere(counts):
        colour = "white" if row != column and counts[row, column] > 0.6 * peak else "black"
        text = str(counts[row, column])
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, size=size)
    ticks, labels = np.arange(len(names)) + 0.5, list(map(_format_class, names))
    slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(ticks, labels, **slanted if max(map(len, labels)) > 3 else {})
    axes.set_yticks(ticks, labels)
    axes.set(xlabel="predicted class", ylabel="true class", ylim=(len(names), 0))
    return figure


@apply_style
def plot_mistakes(
    images: Any, captions: Sequence[tuple[int, str, str, float]], mistake_count: int, title: str
) -> Figure:
    """A caption has the image's index, its class, the predicted class and its probability."""
    if not captions:
        return Figure(WIDTH, 0.2, f"{title}\nNo image is misclassified.")
    title += (
        f"\nThe {len(captions)} of {mistake_count:,} mistakes with the highest loss\nEach has its "
        "index, the prediction's probability, and its class → the prediction"
    )
    row_count = math.ceil(len(captions) / _COLUMN_COUNT)
    figure = Figure(WIDTH, 1.22 * row_count, title)
    panels = figure.subplots(row_count, _COLUMN_COUNT, squeeze=False).ravel()
    for axes in panels:
        axes.set_axis_off()
    for axes, image, caption in zip(panels, images, captions, strict=False):
        index, label, predicted, probability = caption
        axes.imshow(image, cmap="gray", vmin=0, vmax=255, interpolation="none")
        lines = (
            f"#{index} ({probability:.0%})",
            _format_class(label, 15),
            f"→ {_format_class(predicted, 13)}",
        )
        axes.set_title("\n".join(lines), size=6, pad=2)
    return figure
