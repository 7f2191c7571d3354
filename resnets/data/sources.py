"""Finds the reader of a data set that is not built in, and completes its splits."""

import difflib
import importlib.util
import os
import re
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import filelock
import numpy as np

from resnets import console
from resnets.data.catalog import (
    CATALOG,
    HOLDOUT_STRIDE,
    IMAGENET,
    IMAGENET_CLASSES,
    USER_DATA_NAMES,
    Shape,
)
from resnets.data.file_access import find_files
from resnets.data.image_io import iterate_images
from resnets.data.index_cache import get_data_root
from resnets.data.readers import arrays, class_directories, imagenet_archives, tfds_directories
from resnets.data.readers.directory_layout import Layout, find_image_root, read_layout
from resnets.data.streamed import Collection, Source, Subset
from resnets.errors import ConfigError, DataError

_IMAGENET_ADVICE = (
    "Pass --config.data.dir=PATH: the directory with "
    f"{' and '.join(imagenet_archives.ARCHIVES.values())}, one with train/ and val/, Kaggle's "
    "directory, parquet files or a TFDS directory"
)
# This runs in a subprocess, as TensorFlow would allocate this process's GPU memory.
_PREPARE_SCRIPT = """
import sys, tensorflow_datasets as tfds
builder = tfds.builder(sys.argv[1], data_dir=sys.argv[2], file_format="array_record")
builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
"""


def count_classes_and_images(
    name: str, directory: str | None, validation: bool, class_count: int | None
) -> tuple[int, int]:
    """Returns the number of classes and of training images.

    Without a `class_count` from the user, a layout is refused if it may have other classes.
    """
    collection = _read_collection(name, directory, verify=False, is_strict=not class_count)
    splits = _complete_splits(collection, validation)
    return len(collection.class_names), len(splits["train"])


def measure_images(name: str, directory: str) -> tuple[Shape | None, int]:
    """Returns the median shape of a sample of the images, from their headers, and their count."""
    splits = _read_collection(name, directory, verify=False, for_evaluation=True).splits
    source = splits.get("unsplit") or next(iter(splits.values()))
    image_count = sum(len(split) for key, split in splits.items() if key != "unsplit")
    if not hasattr(source, "sample_sizes") or not (sizes := source.sample_sizes()):
        return None, image_count
    height, width = map(statistics.median_low, zip(*sizes, strict=True))
    channels = source.images.shape[3] if isinstance(source, arrays.ArrayImages) else 3
    return (height, width, channels), image_count


def open_collection(
    name: str, directory: str | None, validation: bool, for_evaluation: bool = False
) -> Collection:
    """Opens the data set, and holds out any missing test or validation split from training."""
    collection = _read_collection(name, directory, verify=True, for_evaluation=for_evaluation)
    return replace(collection, splits=_complete_splits(collection, validation))


def _complete_splits(collection: Collection, validation: bool) -> dict[str, Source]:
    splits = dict(collection.splits)
    if "test" not in splits and "validation" in splits:
        splits["test"] = splits.pop("validation")
    if "train" not in splits:  # Test images alone are sufficient for evaluation.
        splits["train"] = Subset(splits["test"], np.arange(0))
    for split in ("test", "validation") if validation else ("test",):
        if split not in splits:
            is_held_out = np.arange(len(splits["train"])) % HOLDOUT_STRIDE == 0
            splits[split] = Subset(splits["train"], np.flatnonzero(is_held_out))
            splits["train"] = Subset(splits["train"], np.flatnonzero(~is_held_out))
    return splits


def _read_collection(
    name: str,
    directory: str | None,
    verify: bool,
    for_evaluation: bool = False,
    is_strict: bool = False,
) -> Collection:
    """Recognises the format by content. Data `for_evaluation` needs no training split."""
    if name in USER_DATA_NAMES and directory is None:
        content = "class directories" if name == "folder" else "an .npz file or IDX files"
        raise ConfigError(f"data.name={name} needs --config.data.dir=PATH to {content}.")
    if not (path := Path(directory) if directory else get_data_root()).exists() and directory:
        advice = "Pass --config.data.dir=PATH."
        if path.parent.name == arrays.CACHE_DIRECTORY:
            advice = (
                "It was the cached copy of arrays from Python. Pass the same arrays as data.dir "
                "again, in Python or as an .npz file."
            )
        raise DataError(f"data.dir does not exist: {path}. {advice}")
    if name not in USER_DATA_NAMES and (found := tfds_directories.find_directory(path, name)):
        return tfds_directories.read_collection(found, name, verify)
    if name == IMAGENET and (found := _find_imagenet_archives(path)):
        return imagenet_archives.read_collection(found)
    if directory is None:
        return tfds_directories.read_collection(_prepare_tfds(name, path), name, verify)

    accepts_directories = for_evaluation or name in ("folder", IMAGENET)
    has_images = path.is_dir() and any(iterate_images(find_image_root(path)))
    is_directory_tree = accepts_directories and has_images
    if (name == "arrays" or not is_directory_tree) and (tables := _read_tables(name, path, verify)):
        if len(tables.class_names) < 2 and not for_evaluation:
            raise DataError(f"{path} has one class, and training needs two or more.")
        return tables
    if is_directory_tree:
        try:
            layout = read_layout(path, needs_training=not for_evaluation and name != IMAGENET)
        except DataError:
            if tables := _read_tables(name, path, verify):  # The images illustrate its README.
                return tables
            raise
        if is_strict and layout.ambiguities:
            count = len(layout.class_names)
            raise DataError(
                f"{layout.ambiguities[0]} To train on the {count:,} classes as they are, set "
                f"data.classes={count}."
            )
        return _read_class_directories(name, path, layout, verify, for_evaluation)
    expected = {
        "folder": "images. It needs two or more class directories, as in cats/1.jpg and dogs/1.jpg",
        "arrays": ".npz file, IDX files or parquet files",
        IMAGENET: f"{IMAGENET}. {_IMAGENET_ADVICE}",
    }.get(name, f"TFDS directory of {name}")
    hint = " For class directories, set data.name=folder." if has_images else ""
    raise DataError(f"data.dir={path} contains no {expected}.{hint}")


def _read_tables(name: str, path: Path, verify: bool) -> Collection | None:
    """Reads arrays or parquet files, if there are any."""
    if files := arrays.find_array_files(path):
        collection = arrays.read_collection(path, files)
    elif files := find_files(path, "*.parquet"):
        from resnets.data.readers import parquet  # PyArrow is slow to import.

        collection = parquet.read_collection(path, files)
    else:
        return None
    splits, class_names = dict(collection.splits), collection.class_names
    if splits.keys() == {"train"}:
        splits["unsplit"] = splits["train"]
    if verify and "train" in splits:  # Rows may cycle through the classes, and so bias a holdout.
        order = np.argsort(splits["train"].digests_and_labels[:, 0], kind="stable")
        splits["train"] = Subset(splits["train"], order)
    if name == IMAGENET and len(class_names) == IMAGENET_CLASSES:  # Only their names differ.
        class_names = imagenet_archives.get_class_names()
    return replace(collection, splits=splits, class_names=class_names)


def _read_class_directories(
    name: str, path: Path, layout: Layout, verify: bool, for_evaluation: bool
) -> Collection:
    has_synsets = all(re.match(r"n\d{8}", class_name) for class_name in layout.class_names)
    is_test_only = name == IMAGENET and "unsplit" in layout.splits and has_synsets
    if not (for_evaluation or is_test_only or layout.splits.keys() & {"validation", "test"}):
        if name == IMAGENET:
            raise DataError(f"{path} has no labelled validation images. {_IMAGENET_ADVICE}.")
        (listing,) = layout.splits.values()
        if all(len(files) == 1 for files in listing.values()):
            raise DataError("Each class has one image, which leaves none to test on.")
    is_imagenet = (
        name == IMAGENET and has_synsets or imagenet_archives.are_all_synsets(layout.class_names)
    )
    collection = class_directories.read_collection(path, layout, verify, not is_imagenet)
    if is_test_only:
        return replace(collection, splits={"test": collection.splits["unsplit"]})
    return collection


def _find_imagenet_archives(path: Path) -> Path | None:
    for directory in [path.parent] if path.is_file() else [path, path / "downloads" / "manual"]:
        if any((directory / archive).exists() for archive in imagenet_archives.ARCHIVES.values()):
            return directory
    return None


def _prepare_tfds(name: str, root: Path) -> Path:
    if "://" in (url := os.environ.get("TFDS_DATA_DIR", "")):
        raise DataError(
            f"Cannot read {name} from TFDS_DATA_DIR={url}, which is a URL. Mount or copy it, and "
            "pass --config.data.dir=PATH."
        )
    if name == IMAGENET:
        raise DataError(
            f"{root} contains no {IMAGENET}, and its licence allows no automatic download. "
            f"{_IMAGENET_ADVICE}."
        )
    import tensorflow_datasets as tfds  # TFDS is slow to import.

    known_names = [*CATALOG, *USER_DATA_NAMES, *tfds.list_builders(with_community_datasets=False)]
    if (builder_name := name.partition("/")[0]) not in known_names:
        matches = difflib.get_close_matches(name, known_names, 1)
        hint = f" Did you mean {matches[0]}?" if matches else ""
        raise ConfigError(f"data.name={name} is neither a built-in nor a TFDS data set.{hint}")
    if not importlib.util.find_spec("tensorflow"):
        raise DataError(
            f"TFDS needs TensorFlow to prepare {name}. Install the extra, pip install "
            '".[tensorflow]" in the checkout, or pass a prepared copy as --config.data.dir=PATH.'
        )
    console.log_info(f"Preparing {name} in {root}")
    with filelock.FileLock(root / f".resnets_{builder_name}.lock"):
        command = [sys.executable, "-c", _PREPARE_SCRIPT, name, str(root)]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        raise DataError(f"TFDS could not prepare {name}: {cause[:400]}")
    return tfds_directories.find_directory(root, name) or root / name
