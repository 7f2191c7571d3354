"""Records which images a run's weights were trained on, so that none of them is ever scored."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from resnets import build, console
from resnets.config.loader import restore_config
from resnets.data import npz
from resnets.data.dataset import Dataset, drop_images
from resnets.errors import DataError, ResnetsError, RunError
from resnets.runs.file_io import translate_write_errors, write_atomically
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.training import distributed

DIGESTS_FILE = "training_images.npz"
_NO_DIGESTS = np.zeros(0, np.int64)


def record_training_images(run_directory: Path, dataset: Dataset) -> Dataset:
    """Stores the digests of `dataset.train` and of the training images of the run's parents.

    Returns `dataset` without any of them in its scored splits. Every process makes this call.
    """
    digests = distributed.run_on_leader(lambda: _store_digests(run_directory, dataset))
    return exclude_training_images(dataset, digests, f"The parent of {run_directory}")


def copy_training_digests(source: Path, destination: Path) -> None:
    if (digests := _read_digests(source)) is not None:
        with translate_write_errors(destination):
            write_atomically(destination / DIGESTS_FILE, npz.dumps({"digests": digests}))


def load_training_digests(
    run_directory: Path, dataset: Dataset, data_name: str
) -> np.ndarray | None:
    """Returns the digests of a run's and its parents' training images, or None if unknown.

    A run from 0.4.0 stores none, so they are computed from `dataset`, whose `data.name` is
    `data_name`, or from the run's `data.dir`, if either has the run's fingerprint.
    """
    if (digests := _read_digests(run_directory)) is not None:
        return digests
    record = RunDirectory(run_directory).read_record()
    if record.data_fingerprint is None:  # Imported weights. An export names its training data.
        if dataset.matches_fingerprint(record.trained_on):
            return _collect_non_test_digests(dataset)
        is_saved = "step" in (record.parent or {})  # By `TrainedModel.save`.
        return _load_parent_digests(record, dataset, data_name) if is_saved else _NO_DIGESTS
    if (digests := _recompute_digests(record, dataset, data_name)) is None:
        return None
    return np.union1d(digests, _load_parent_digests(record, dataset, data_name))


def exclude_training_images(
    dataset: Dataset, digests: np.ndarray, run: str | os.PathLike[str]
) -> Dataset:
    """Drops the images with these `digests` from the test and validation splits."""
    splits = {}
    for name, split in dataset.scored_splits.items():
        excluded = digests
        if name == "test" and dataset.is_benchmark:
            excluded = np.setdiff1d(digests, _collect_non_test_digests(dataset))
        splits[name] = drop_images(split, excluded)
        if name == "test" and not len(splits[name]):
            raise DataError(
                f"{run} was trained on all {len(split):,} test images in {dataset.directory}. "
                "Set data.dir to data with other test images."
            )
        if count := len(split) - len(splits[name]):
            console.log_warning(
                f"{run} was trained on {count:,} of the {len(split):,} {name} images in "
                f"{dataset.directory}. They are not scored."
            )
    return replace(dataset, test=splits["test"], validation=splits.get("validation") or None)


def _collect_non_test_digests(dataset: Dataset) -> np.ndarray:
    validation_digests = dataset.validation.image_digests if dataset.validation else _NO_DIGESTS
    return np.concatenate([dataset.train.image_digests, validation_digests])


def _read_digests(run_directory: Path) -> np.ndarray | None:
    try:
        return npz.loads((run_directory / DIGESTS_FILE).read_bytes())["digests"]
    except (FileNotFoundError, ValueError, KeyError):
        return None


def _store_digests(run_directory: Path, dataset: Dataset) -> np.ndarray:
    if (digests := _read_digests(run_directory)) is not None:
        return digests
    record = RunDirectory(run_directory).read_record()
    parent_digests = _load_parent_digests(record, dataset, record.settings["data.name"])
    digests = np.union1d(dataset.train.image_digests, parent_digests)
    with translate_write_errors(run_directory):
        write_atomically(run_directory / DIGESTS_FILE, npz.dumps({"digests": digests}))
    return digests


def _recompute_digests(record: RunRecord, dataset: Dataset, data_name: str) -> np.ndarray | None:
    settings = record.settings
    if settings["data.name"] != data_name:  # Not worth a download or a pass over ImageNet.
        return _NO_DIGESTS
    if dataset.matches_fingerprint(record.data_fingerprint):
        if settings["data.validation"] and dataset.validation:
            return dataset.train.image_digests
        return _collect_non_test_digests(dataset)
    names = "data.name", "data.dir", "data.validation"
    with contextlib.suppress(ResnetsError):
        original = build.open_dataset(restore_config({name: settings[name] for name in names}))
        if original.matches_fingerprint(record.data_fingerprint):
            return original.train.image_digests
    return None


def _load_parent_digests(record: RunRecord, dataset: Dataset, data_name: str) -> np.ndarray:
    if not record.parent:
        return _NO_DIGESTS
    parent_directory = Path(record.parent["source"])
    with contextlib.suppress(RunError):  # A run outlives its parent.
        if (digests := load_training_digests(parent_directory, dataset, data_name)) is not None:
            return digests
    console.log_warning(f"The training images of the parent run {parent_directory} are unknown.")
    return _NO_DIGESTS
