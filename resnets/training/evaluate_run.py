"""Evaluates a stored run, on the data that it was trained with or on other data."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from resnets import build, console
from resnets.config.loader import override_evaluation
from resnets.data.class_matching import match_classes
from resnets.data.dataset import Dataset
from resnets.errors import ConfigError, DataError, RunError
from resnets.runs.figure_formats import check_figure_format
from resnets.runs.file_io import check_outputs
from resnets.runs.run_directory import RunDirectory
from resnets.training import devices, memory, mistakes
from resnets.training.assembly import build_fast_model, make_evaluator
from resnets.training.evaluation import SMALLER_TEST_BATCH
from resnets.training.trained_model import ConfigSource, TrainedModel, as_trained_model
from resnets.training.training_images import (
    DIGESTS_FILE,
    exclude_training_images,
    load_training_digests,
)

SPLITS = "train", "validation", "test"


@memory.translate_oom_errors(SMALLER_TEST_BATCH)
def evaluate(
    run: TrainedModel | str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    config: ConfigSource = None,
    step: int | None = None,
    *,
    split: str | None = None,
    out: str | os.PathLike[str] | None = None,
    format: str = "png",
    ema: bool = False,
) -> dict[str, Any]:
    """Scores every image of a split once, without augmentation.

    Args:
        run: A loaded model, a run directory, or a shipped run's name.
        overrides: Evaluation settings by dotted name, such as `{"data.dir": "photos"}`.
        config, step, ema: As for `load`.
        split: "train", "validation" or "test". By default the test split is scored, and the
            validation split if the run has one.
        out: A directory for each prediction, the errors by class, the confusion matrix and the
            worst mistakes, of `split` or else of the test split.
        format: The format of the figures in `out`: "png", "pdf" or "svg".

    Returns:
        "model", "step", and each split's scores, such as "test_error" in percent.

    Example:
        >>> resnets.evaluate("resnet20")["test_error"]
    """
    if split not in (None, *SPLITS):
        raise ConfigError(f"split is {split!r}; expected one of {', '.join(SPLITS)}.")
    check_figure_format(format)
    devices.use_compilation_cache()
    trained = as_trained_model(run, config, step, ema)
    if split == "validation" and not trained.config.data.validation:
        raise ConfigError("The run has no validation split: it trained with data.validation=false.")
    trained, dataset = load_evaluation_data(trained, overrides or {})
    splits = {split: getattr(dataset, split)} if split else dataset.scored_splits
    if split and not splits[split]:
        raise DataError(f"{dataset.directory} has no {split} split.")
    if out is not None:
        check_outputs(Path(out), mistakes.list_output_names(format))
    reported, batches = split or "test", []

    def collect_predictions(name: str, logits: np.ndarray, labels: np.ndarray) -> None:
        if name == reported:
            batches.append(mistakes.Predictions.from_logits(logits, labels))

    with jax.enable_x64(False):
        mesh = devices.make_mesh()
        model = build_fast_model(trained.config, trained.evaluation_precision, mesh)
        scores = make_evaluator(trained.config, model, trained.normalizer, mesh)(
            trained.variables,
            splits,
            ema=trained.ema_variables,
            on_logits=None if out is None else collect_predictions,
        )
    result = {"model": model.description.title, "step": trained.step, **scores}
    if out is not None:
        predictions = mistakes.Predictions(*map(np.concatenate, zip(*batches, strict=True)))
        title = f"{result['model']}, step {trained.step:,}, {reported} split"
        report = mistakes.MistakeReport(predictions, splits[reported], trained.class_names)
        report.write(Path(out), result | {"split": reported}, title, format)
    return result


def apply_evaluation_overrides(trained: TrainedModel, overrides: Mapping[str, Any]) -> TrainedModel:
    return replace(trained, config=override_evaluation(trained.config, overrides))


def load_evaluation_data(
    trained: TrainedModel, overrides: Mapping[str, Any]
) -> tuple[TrainedModel, Dataset]:
    """Returns the model under `overrides`, and data that scores no training image."""
    trained.check_classifier()
    trained = apply_evaluation_overrides(trained, overrides)
    dataset, run = build.open_dataset(trained.config, for_evaluation=True), trained.workdir
    data_directory = trained.config.data.dir or dataset.directory
    record = RunDirectory(run).read_record() if run else None
    stored_fingerprint = record.data_fingerprint if record else None
    is_training_data = dataset.matches_fingerprint(record.trained_on if record else None)
    if stored_fingerprint and not is_training_data and "data.dir" not in overrides:
        raise RunError(
            f"{data_directory} does not hold the data that {run} trained on. "
            "Choose the data with --config.data.dir=PATH."
        )
    digests = np.zeros(0, np.int64)
    if run:
        if (found := load_training_digests(run, dataset, trained.config.data.name)) is None:
            raise RunError(
                f"Cannot exclude training images from {data_directory}: {run} has no readable "
                f"{DIGESTS_FILE}, and its training data has changed or moved. Repeat its training "
                "command with the original data as data.dir, which writes that file."
            )
        digests = found
    if dataset.unsplit and not is_training_data:
        console.log_info(f"{data_directory} has no splits, so all of it is the test split.")
        dataset = replace(
            dataset, train=dataset.train.select(np.arange(0)), test=dataset.unsplit, validation=None
        )
    dataset = exclude_training_images(dataset, digests, run or "The model")
    return trained, _relabel_dataset(dataset, trained.class_names, not stored_fingerprint)


def _relabel_dataset(dataset: Dataset, class_names: tuple[str, ...], is_imported: bool) -> Dataset:
    if dataset.class_names == class_names:
        return dataset
    labels = match_classes(dataset.class_names, class_names, is_imported, dataset.has_label_order)
    return replace(
        dataset,
        train=dataset.train.relabel(labels),
        test=dataset.test.relabel(labels),
        validation=dataset.validation and dataset.validation.relabel(labels),
        unsplit=None,
        class_names=class_names,
    )
