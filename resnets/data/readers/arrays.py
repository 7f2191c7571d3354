"""Reads images and labels from an .npz file, from IDX files, or from arrays in Python."""

import functools
import gzip
import hashlib
import math
import os
import pickle
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from resnets.data import npz
from resnets.data.examples import compute_image_digest, index_labels
from resnets.data.file_access import (
    check_fits_in_memory,
    find_files,
    translate_read_errors,
    write_atomically,
)
from resnets.data.index_cache import Arrays, compute_cache_key, get_data_root
from resnets.data.split_names import parse_split, split_words
from resnets.data.streamed import Collection
from resnets.errors import DataError

CACHE_DIRECTORY = "resnets_arrays"
_ROLE_WORDS = {"x": {"x", "image", "images"}, "y": {"y", "label", "labels", "targets"}}
_MAX_COPIED_BYTES = 2**28  # Each decoding process of a streamed run gets a copy.
_IDX_PATTERN = "*[-._]idx[0-9]*"
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@dataclass(frozen=True)
class ArrayImages:
    name: str
    images: np.ndarray  # The dtype is uint8, and the layout NHWC.
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return Image.fromarray(_convert_to_rgb(self.images[index])), int(self.labels[index])

    def __getstate__(self) -> dict[str, Any]:
        if self.images.nbytes > _MAX_COPIED_BYTES:
            raise pickle.PicklingError(f"{self.name} is too large to copy into each one")
        return self.__dict__

    def describe_image(self, index: int) -> str:
        return f"{self.name}[{index}]"

    def sample_sizes(self) -> list[tuple[int, int]]:
        return [self.images.shape[1:3]]

    @functools.cached_property
    def digests_and_labels(self) -> np.ndarray:
        """A grey image is hashed as RGB, so that it has the digest of its image file."""
        digests = [compute_image_digest(_convert_to_rgb(image).tobytes()) for image in self.images]
        return np.stack([np.array(digests, np.int64), self.labels], 1)


def _convert_to_rgb(image: np.ndarray) -> np.ndarray:
    return image if image.shape[2] == 3 else image.repeat(3, 2)


def find_array_files(path: Path) -> list[Path]:
    """Returns the .npz file or the IDX files at `path`, or an empty list."""
    if files := find_files(path, "*.npz", max_depth=0):
        return files
    is_idx_file = path.is_file() and path.match(_IDX_PATTERN)
    files = find_files(path.parent if is_idx_file else path, _IDX_PATTERN)
    # torchvision keeps each file both unpacked and compressed. The latter has a checksum.
    return list({str(file).removesuffix(".gz"): file for file in files}.values())


def read_collection(path: Path, files: list[Path]) -> Collection:
    return _read_collection(path, tuple(files), compute_cache_key(files))


@functools.lru_cache(1)  # Resolving a config reads the data set, just before it is loaded.
def _read_collection(path: Path, files: tuple[Path, ...], _cache_key: str) -> Collection:
    if files[0].suffix != ".npz":
        root = os.path.commonpath([file.parent for file in files])
        arrays = {file.relative_to(root).as_posix(): _read_idx(file) for file in files}
    elif len(files) == 1:
        arrays = _read_npz(files[0])
    else:
        raise DataError(f"{path} has {len(files)} .npz files. Set data.dir to one of them.")
    class_names, splits = _convert_arrays(arrays, str(path))
    return Collection(class_names, dict(splits), "arrays", path)


def store_arrays(arrays: Any) -> Path:
    """Writes a dict, `(x, y)` or `((x, y), (x, y))` to a file that is named by its content."""
    if isinstance(arrays, tuple | list):
        is_nested = all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in arrays)
        if len(arrays) != 2:
            raise DataError("data.dir must be a dict of arrays, (x, y), or ((x, y), (x, y)).")
        pairs = zip(("train", "test"), arrays if is_nested else [arrays], strict=False)
        arrays = {f"{r}_{s}": a for s, pair in pairs for r, a in zip("xy", pair, strict=True)}
    try:
        arrays = {str(name): np.asarray(array) for name, array in arrays.items()}
    except ValueError as error:
        raise DataError(f"data.dir has a value that is not a rectangular array: {error}") from None
    class_names, splits = _convert_arrays(arrays, "data.dir")
    converted = {"class_names": np.array(class_names)}
    for split, source in splits.items():
        converted |= {f"x_{split}": source.images, f"y_{split}": source.labels}
    content = npz.dumps(converted)
    file = get_data_root() / CACHE_DIRECTORY / f"{hashlib.sha256(content).hexdigest()[:16]}.npz"
    try:
        if not file.is_file() or file.read_bytes() != content:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, content)
    except OSError as error:
        raise DataError(
            f"Cannot copy the arrays to {file}: {error.strerror}. Free some space, or set "
            "TFDS_DATA_DIR to another directory."
        ) from None
    return file


def _read_npz(file: Path) -> Arrays:
    with translate_read_errors(file):
        with zipfile.ZipFile(file) as archive:
            check_fits_in_memory(sum(member.file_size for member in archive.infolist()), file)
        try:
            return npz.load(file)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
    raise DataError(
        f"{file} has an array of Python objects, which cannot be loaded without running code. Save "
        "images of one size as numbers, and labels as integers or with .astype(str)."
    )


def _read_idx(file: Path) -> np.ndarray:
    """Reads LeCun's format: two zero bytes, a type code, a rank, the dimensions and the values."""
    open_file: Any = gzip.open if file.suffix == ".gz" else open
    with translate_read_errors(file), open_file(file, "rb") as stream:
        zeros, type_code, rank = struct.unpack(">HBB", stream.read(4))
        if zeros or type_code not in _IDX_DTYPES:
            raise ValueError("it has no IDX header")
        shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
        dtype = np.dtype(_IDX_DTYPES[type_code])
        check_fits_in_memory(byte_count := math.prod(shape) * dtype.itemsize, file)
        if len(content := stream.read(byte_count + 1)) != byte_count:
            raise ValueError(f"its length does not match its shape, {shape}")
        return np.frombuffer(content, dtype).reshape(shape)


def _convert_arrays(arrays: Arrays, origin: str) -> tuple[tuple[str, ...], dict[str, ArrayImages]]:
    """Returns the class names and the splits."""
    names = _match_array_names(list(arrays), origin)
    images = {s: _reshape_images(arrays[x], f"{x} in {origin}") for s, (x, _) in names.items()}
    if len(shapes := {array.shape[1:] for array in images.values()}) > 1:
        raise DataError(f"The splits of {origin} have different image shapes: {sorted(shapes)}.")
    scales = {_find_pixel_scale(images[s], f"{x} in {origin}") for s, (x, _) in names.items()}
    if len(scales) > 1:
        raise DataError(f"{origin} has pixels from 0 to 1 in one split, and to 255 in another.")
    labels = {s: _flatten_labels(arrays[y], f"{y} in {origin}") for s, (_, y) in names.items()}
    given_names = [_to_text(name) for name in np.ravel(arrays.get("class_names", []))]
    class_names, labels = index_labels(labels, given_names, origin)
    splits = {}
    for split, (x, y) in names.items():
        if len(pixels := images[split]) != len(labels[split]):
            raise DataError(
                f"{origin} has {len(pixels):,} images in {x}, and "
                f"{len(labels[split]):,} labels in {y}."
            )
        if pixels.dtype != np.uint8:
            pixels = np.rint(pixels * np.float32(max(scales))).clip(0, 255).astype(np.uint8)
        splits[split] = ArrayImages(x, np.ascontiguousarray(pixels), labels[split])
    return class_names, splits


def _to_text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _match_array_names(names: list[str], origin: str) -> dict[str, tuple[str, str]]:
    """Returns the names of each split's images and labels."""
    matches: dict[tuple[str, str], str] = {}
    for name in names:
        base_name = name.rpartition("/")[2]
        words = split_words(base_name)
        roles = [role for role, role_words in _ROLE_WORDS.items() if role_words.intersection(words)]
        split = parse_split(base_name)[0] or ("train" if len(words) == 1 else None)
        if split and len(roles) == 1 and matches.setdefault((split, roles[0]), name) != name:
            raise DataError(
                f"{origin} has both {matches[split, roles[0]]} and {name}; expected one."
            )
    splits = [s for s in ("train", "validation", "test") if {(s, "x"), (s, "y")} & matches.keys()]
    required = [(split, role) for split in splits or ["train"] for role in "xy"]
    if missing := [f"{role}_{split}" for split, role in required if (split, role) not in matches]:
        raise DataError(
            f"{origin} lacks {' and '.join(missing)}: it has "
            f"{', '.join(names[:10]) or 'no arrays'}. Expected x_train, y_train, x_test and y_test."
        )
    return {split: (matches[split, "x"], matches[split, "y"]) for split in splits}


def _reshape_images(array: np.ndarray, name: str) -> np.ndarray:
    """Returns NHWC images."""
    if array.dtype.kind not in "buif" or not array.size:
        raise DataError(
            f"{name} has {array.size:,} values of dtype {array.dtype}; expected pixels."
        )
    if array.ndim == 2 and (side := math.isqrt(array.shape[1])) ** 2 == array.shape[1]:
        return array.reshape(-1, side, side, 1)
    if array.ndim == 3:
        return array[..., None]
    if array.ndim == 4 and array.shape[3] in (1, 3):
        return array
    if array.ndim == 4 and array.shape[1] in (1, 3):
        return array.transpose(0, 2, 3, 1)
    raise DataError(
        f"{name} has the shape {array.shape}; expected (N, H, W), (N, H, W, C) or (N, C, H, W), "
        "where C is 1 or 3."
    )


def _find_pixel_scale(images: np.ndarray, name: str) -> int:
    """Returns the factor that maps the pixels to 0-255."""
    low, high = float(images.min()), float(images.max())
    if images.dtype.kind in "bf" and low >= 0 and high <= 1.001:
        return 255
    # Fractions of a small range, such as 0 to 3, would be lost in rounding.
    is_coarse = images.dtype.kind == "f" and high < 16 and (images % 1).any()
    if low >= 0 and high <= 255 and not is_coarse:
        return 1
    raise DataError(
        f"{name} has values from {low:.4g} to {high:.4g}; expected 0 to 255, or floats from 0 to "
        "1. Pass pixels without normalisation: training normalises them."
    )


def _flatten_labels(array: np.ndarray, name: str) -> np.ndarray:
    """Returns one integer or string per image."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 1 and array.dtype.kind in "OSUT":
        values = array.tolist()
        if all(isinstance(value, str | bytes) for value in values):
            return np.array([_to_text(value) for value in values], str)
        array = np.array(values)
    if array.dtype.kind in "buif" and np.isfinite(array).all() and not (array % 1).any():
        if array.ndim == 1:
            return array.astype(np.int64)
        if array.ndim == 2 and array.size and array.min() == 0 and (array.sum(1) == 1).all():
            return array.argmax(1)
    raise DataError(
        f"{name} has {array.dtype} values of shape {array.shape}; expected one integer, string or "
        "one-hot row per image, with none missing."
    )
