"""Converts digits or any copy of CIFAR into a cached .npz file, once."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from resnets import console
from resnets.data import npz
from resnets.data.catalog import DatasetInfo
from resnets.data.examples import Examples, Splits, check_splits
from resnets.data.file_access import find_files, translate_read_errors
from resnets.data.index_cache import Arrays, compute_cache_key, get_data_root, load_cached
from resnets.data.readers import cifar, tfds_directories
from resnets.data.readers.tfds_directories import CACHE_PREFIX
from resnets.errors import DataError

_CACHE_FILE = "examples.npz"
type _Source = tuple[str, Callable[[], Splits]]  # A cache key, and a function that reads the data.


def load_splits(info: DatasetInfo, data_directory: str | None) -> tuple[Splits, Path]:
    """Returns the examples and their cache directory. `data_directory` is never written to."""
    if not (source := find_source(info, data_directory)):
        raise DataError(
            f"data.dir contains no {info.name}: {data_directory}. Expected "
            f"{cifar.describe_files(info)}, all its train and test parquet files, or a TFDS "
            "directory. For class directories, set data.name=folder. Leave data.dir unset to "
            "download it, or use --config=quickstart, which needs no data."
        )
    cache_key, read_source = source
    file = get_data_root() / (CACHE_PREFIX + info.name) / cache_key / _CACHE_FILE

    def convert_source() -> Arrays:
        if file.exists():
            console.log_warning(f"Preparing {info.name} again: {file} is damaged.")
        splits = read_source()
        check_splits(splits, info, data_directory or info.name)
        console.log_info(f"Preparing {info.name} in {file.parent}")
        images = {f"x_{name}": split.images for name, split in splits.items()}
        return images | {f"y_{name}": split.labels for name, split in splits.items()}

    keys = {f"{role}_{name}" for role in "xy" for name in info.sizes}
    cached = load_cached(file, convert_source, lambda stored: stored.keys() == keys)
    if not file.exists():
        console.log_warning(
            f"Cannot write {file}, so {info.name} will be prepared again next time. Free some "
            "space, or set TFDS_DATA_DIR to another directory."
        )
    return _unpack_splits(cached, info), file.parent


def _unpack_splits(arrays: Arrays, info: DatasetInfo) -> Splits:
    return {name: Examples(arrays[f"x_{name}"], arrays[f"y_{name}"]) for name in info.sizes}


def find_source(info: DatasetInfo, data_directory: str | None) -> _Source | None:
    """Returns None if `data_directory` has no copy of the data set."""
    if info.name == "digits":
        return "default", _read_digits
    if data_directory is None:
        return "default", lambda: _read_default_cifar(info)
    if not (path := Path(data_directory)).exists():
        raise DataError(f"data.dir does not exist: {path}. Pass --config.data.dir=PATH.")
    read_source: Callable[[], Splits]
    cached_files = [
        path / _CACHE_FILE,
        *sorted(path.glob(f"{CACHE_PREFIX}{info.name}/*/{_CACHE_FILE}")),
    ]
    if path.suffix not in (".npz", ".parquet") and (files := cifar.find_files(path, info)):
        read_source = functools.partial(cifar.read_splits, files, info)
    elif directory := _find_tfds_directory(path, info):
        files = sorted(directory.iterdir())
        read_source = functools.partial(tfds_directories.read_splits, directory, info)
    elif files := [file for file in cached_files if file.is_file()][:1]:
        read_source = functools.partial(_read_copied_cache, files[0], info)
    elif (files := find_files(path, "*.parquet")) and (
        reader := _make_parquet_reader(path, files, info)
    ):
        read_source = reader
    else:
        return None
    return f"local_{compute_cache_key([file.resolve() for file in files])}", read_source


def _find_tfds_directory(path: Path, info: DatasetInfo) -> Path | None:
    names = info.name, CACHE_PREFIX + info.name
    return next(filter(None, (tfds_directories.find_directory(path, name) for name in names)), None)


def _read_copied_cache(file: Path, info: DatasetInfo) -> Splits:
    with translate_read_errors(file):
        return _unpack_splits(npz.load(file), info)


def _make_parquet_reader(
    path: Path, files: list[Path], info: DatasetInfo
) -> Callable[[], Splits] | None:
    from resnets.data.readers import parquet  # PyArrow is slow to import.

    if info.sizes.keys() - (groups := parquet.group_files(path, files)).keys():
        return None
    if any(parquet.count_rows(groups[name]) != size for name, size in info.sizes.items()):
        return None
    return lambda: {name: parquet.read_examples(groups[name]) for name in info.sizes}


def _read_default_cifar(info: DatasetInfo) -> Splits:
    if directory := tfds_directories.find_directory(get_data_root() / info.name, info.name):
        return tfds_directories.read_splits(directory, info)
    # Release 0.5.0 cached its download as a TFDS directory.
    old_cache = get_data_root() / (CACHE_PREFIX + info.name) / "default" / "1.0.0"
    if old_cache.is_dir():
        with contextlib.suppress(DataError):
            return tfds_directories.read_splits(old_cache, info)
    from resnets.data.readers.hugging_face import download_cifar  # Its client is slow to import.

    return download_cifar(info)


def _read_digits() -> Splits:
    """Reads scikit-learn's copy of Alpaydin and Kaynak's digits. Every fifth is a test image."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images[..., None] * (255 / 16)).astype(np.uint8)
    examples = Examples(images, digits.target.astype(np.int32))
    is_test = np.arange(len(examples)) % 5 == 0
    return {"train": examples[~is_test], "test": examples[is_test]}
