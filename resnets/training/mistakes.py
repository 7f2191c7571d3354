"""Collects the prediction for each image of a split, and writes the tables of `evaluate --out`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy

from resnets import console
from resnets.console import escape_unprintable
from resnets.data.dataset import Split
from resnets.runs.figure_formats import FIGURE_FORMATS
from resnets.runs.file_io import to_json, write_result_files
from resnets.runs.table_formats import format_csv

_TABLES = "scores.json", "predictions.csv", "classes.csv", "confusion.csv"
_FIGURES = "classes", "confusion", "mistakes"
_MAX_TABULATED_CLASSES, _MAX_DRAWN_CLASSES, _DRAWN_MISTAKES = 2000, 20, 24


class Predictions(NamedTuple):
    """Each array has one entry for each image."""

    labels: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray  # Of the predicted class.
    losses: np.ndarray

    @classmethod
    def from_logits(cls, logits: np.ndarray, labels: np.ndarray) -> "Predictions":
        log_probabilities = scipy.special.log_softmax(logits.astype(np.float64), axis=-1)
        losses = -log_probabilities[np.arange(len(labels)), labels]
        return cls(labels, logits.argmax(-1), np.exp(log_probabilities.max(-1)), losses)

    @property
    def is_mistake(self) -> np.ndarray:
        """As in the scores, logits that are not finite are a mistake."""
        return (self.predicted != self.labels) | np.isnan(self.probabilities)


def list_output_names(format: str) -> list[str]:
    return [*_TABLES, *(f"{name}.{format}" for name in _FIGURES)]


@dataclass(frozen=True)
class MistakeReport:
    predictions: Predictions
    examples: Split
    class_names: Sequence[str]

    def write(self, directory: Path, scores: dict[str, Any], title: str, format: str) -> None:
        tables = {
            "scores.json": to_json(scores, indent=2),
            "predictions.csv": format_csv(self._list_predictions()),
            "classes.csv": format_csv(self._list_classes()),
        }
        classes = np.union1d(self.predictions.labels, self.predictions.predicted)
        if len(classes) <= _MAX_TABULATED_CLASSES:
            tables["confusion.csv"] = format_csv(self._list_confusions(classes))
        else:
            console.log_info(f"confusion.csv is omitted above {_MAX_TABULATED_CLASSES:,} classes.")
        names = {name for other in FIGURE_FORMATS for name in list_output_names(other)}
        write_result_files(
            directory, tables, lambda: self._render_figures(title, format), names - tables.keys()
        )

    def _list_predictions(self) -> list[dict[str, Any]]:
        columns = (array.tolist() for array in (*self.predictions, self.predictions.is_mistake))
        return [
            {
                "index": index,
                "image": self.examples.describe_image(index),
                "label": label,
                "label_name": self.class_names[label],
                "prediction": predicted,
                "prediction_name": self.class_names[predicted],
                "probability": float(f"{probability:.6g}"),
                "loss": float(f"{loss:.6g}"),
                "correct": int(not is_mistake),
            }
            for index, (label, predicted, probability, loss, is_mistake) in enumerate(
                zip(*columns, strict=True)
            )
        ]

    def _list_classes(self) -> list[dict[str, Any]]:
        """Has a record for each class that has images."""
        labels = self.predictions.labels
        counts, mistakes = np.bincount(labels), np.bincount(labels, self.predictions.is_mistake)
        losses = np.bincount(labels, self.predictions.losses)
        return [
            {
                "label": label,
                "name": self.class_names[label],
                "examples": int(counts[label]),
                "mistakes": int(mistakes[label]),
                "error": float(100 * mistakes[label] / counts[label]),
                "loss": float(f"{losses[label] / counts[label]:.6g}"),
            }
            for label in np.flatnonzero(counts).tolist()
        ]

    def _count_confusions(self, classes: np.ndarray) -> np.ndarray:
        """Entry (i, j) counts the images of `classes[i]` that were predicted as `classes[j]`."""
        pairs = np.stack([self.predictions.labels, self.predictions.predicted])
        rows, columns = np.searchsorted(classes, pairs[:, np.isin(pairs, classes).all(0)])
        counts = np.bincount(rows * len(classes) + columns, minlength=len(classes) ** 2)
        return counts.reshape(len(classes), -1)

    def _list_confusions(self, classes: np.ndarray) -> list[dict[str, Any]]:
        # The label keeps equal names apart, and keeps a spreadsheet from reading a formula.
        headings = [escape_unprintable(f"{label}: {self.class_names[label]}") for label in classes]
        return [
            {"true \\ predicted": heading, **dict(zip(headings, row, strict=True))}
            for heading, row in zip(headings, self._count_confusions(classes).tolist(), strict=True)
        ]

    def _render_figures(self, title: str, format: str) -> dict[str, bytes]:
        from resnets.training import mistake_figures  # Matplotlib is slow to import.

        labels, predicted, probabilities, losses = self.predictions
        mistakes, names = np.flatnonzero(self.predictions.is_mistake), self.class_names
        records = sorted(self._list_classes(), key=lambda record: -record["error"])
        figures = {
            "classes": mistake_figures.plot_class_errors(
                records[:_MAX_DRAWN_CLASSES], len(records), 100 * len(mistakes) / len(labels), title
            )
        }
        all_classes = classes = np.union1d(labels, predicted)
        if len(classes) > _MAX_DRAWN_CLASSES:
            pairs = np.sort(np.stack([labels, predicted], 1)[mistakes])
            pairs, counts = np.unique(pairs, axis=0, return_counts=True)
            ranking = dict.fromkeys([*pairs[np.argsort(-counts, stable=True)].flat, *classes])
            classes = np.sort(list(ranking)[:_MAX_DRAWN_CLASSES])
        figures["confusion"] = mistake_figures.plot_confusion_matrix(
            self._count_confusions(classes), [names[n] for n in classes], len(all_classes), title
        )
        worst = mistakes[np.argsort(-losses[mistakes], stable=True)[:_DRAWN_MISTAKES]]
        captions = [(n, names[labels[n]], names[predicted[n]], probabilities[n]) for n in worst]
        images: Any = self.examples[worst].images if len(worst) else []
        figures["mistakes"] = mistake_figures.plot_mistakes(images, captions, len(mistakes), title)
        return {f"{name}.{format}": figure.render(format) for name, figure in figures.items()}
