"""Reads the parquet files of a Hugging Face image classification set."""

import functools
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow
from PIL import Image
from pyarrow.parquet import ParquetFile, read_schema

from resnets.data.examples import Examples, index_labels
from resnets.data.file_access import open_atomically, read_range, translate_read_errors
from resnets.data.image_check import hash_images
from resnets.data.image_io import open_image, read_image_sizes
from resnets.data.index_cache import Arrays, compute_cache_key, get_index_path, load_cached
from resnets.data.passes import track_progress
from resnets.data.split_names import parse_split
from resnets.data.streamed import Collection, Source
from resnets.errors import DataError

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")
_ROWS_PER_BATCH = 100


@dataclass(frozen=True)
class ParquetImages:
    """Parquet has no random access, so the encoded images are copied to one file in the cache."""

    name: str
    files: list[Path]
    image_column: str
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return self._open_image(*self._index, index), int(self.labels[index])

    def _open_image(self, copy: Path, rows: np.ndarray, index: int) -> Image.Image:
        offset, size, checksum = rows[index, :3].tolist()
        with translate_read_errors(copy):
            if zlib.crc32(encoded := read_range(copy, offset, size)) != checksum:
                raise DataError(f"{copy} is damaged. Delete it, and it will be written again.")
        name = self.describe_image(index)
        return open_image(io.BytesIO(encoded), name=name, apply_exif=False, check_range=False)

    def describe_image(self, index: int) -> str:
        return f"row {index} of {self.name}"

    @property
    def digests_and_labels(self) -> np.ndarray:
        return np.stack([self._index[1][:, 3], self.labels], 1)

    def sample_sizes(self) -> list[tuple[int, int]]:
        sample = itertools.islice(self.iterate_encoded_images(), _ROWS_PER_BATCH)
        return read_image_sizes(map(io.BytesIO, sample))

    def iterate_encoded_images(self) -> Iterator[bytes]:
        for file in self.files:
            with translate_read_errors(file), _open_file(file) as reader:
                row_count = 0
                for batch in reader.iter_batches(_ROWS_PER_BATCH, None, [self.image_column], False):
                    for cell in batch[0].to_pylist():
                        if not (encoded := cell["bytes"] if isinstance(cell, dict) else cell):
                            raise DataError(f"Row {row_count} of {file} has no embedded image.")
                        row_count += 1
                        yield encoded
                if row_count != reader.metadata.num_rows:
                    raise ValueError(f"it ends after {row_count:,} images")

    @functools.cached_property
    def _index(self) -> tuple[Path, np.ndarray]:
        """Has the copy's path, and each image's offset, size, checksum and digest."""
        copy = get_index_path(f"parquet-{compute_cache_key(self.files)}.images")

        def copy_images() -> Arrays:
            images = track_progress(self.iterate_encoded_images(), len(self), "Copying", "images")
            rows = []
            try:
                with open_atomically(copy) as output:
                    for encoded in images:
                        rows.append((output.tell(), len(encoded), zlib.crc32(encoded)))
                        output.write(encoded)
            except OSError as error:
                raise DataError(
                    f"Cannot copy the images of {self.name} to {copy}: {error.strerror}. Free some "
                    "space, or set TFDS_DATA_DIR to another directory."
                ) from None
            index = np.array(rows, np.int64)
            open_copy = functools.partial(self._open_image, copy, index)
            digests = hash_images(open_copy, self.describe_image, len(self))
            return {"rows": np.column_stack([index, digests])}

        def is_current(arrays: Arrays) -> bool:
            return copy.is_file() and copy.stat().st_size == arrays["rows"][:, 1].sum()

        return copy, load_cached(copy.with_suffix(".npz"), copy_images, is_current)["rows"]


def read_collection(path: Path, files: list[Path]) -> Collection:
    groups = group_files(path, files)
    image_column, label_column, class_names = _find_columns(next(iter(groups.values()))[0])
    labels = {split: _read_labels(group, label_column) for split, group in groups.items()}
    if not (labels := {split: array for split, array in labels.items() if len(array)}):
        raise DataError(f"{path} has no labelled images.")
    names, labels = index_labels(labels, class_names, path)
    splits: dict[str, Source] = {
        split: ParquetImages(f"the {split} files in {path}", groups[split], image_column, array)
        for split, array in labels.items()
    }
    return Collection(names, splits, "parquet", path)


def read_examples(files: list[Path]) -> Examples:
    """Decodes one split of a built-in data set, whose labels are indices already."""
    image_column, label_column, _ = _find_columns(files[0])
    source = ParquetImages("", files, image_column, _read_labels(files, label_column))
    with translate_read_errors(files[0]):
        images = [
            open_image(io.BytesIO(e), name=f"in {files[0]}")
            for e in source.iterate_encoded_images()
        ]
        return Examples(np.stack([np.asarray(i) for i in images]), source.labels.astype(np.int32))


def group_files(path: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Returns each split's files, from names like train-00000-of-00002 or train/0000."""
    groups: dict[str, list[Path]] = {}
    configurations = set()
    for file in files:
        prefix = re.sub(r"-\d{5}-of-\d{5}.*", "", file.stem)
        is_nested = prefix.isdecimal() or not parse_split(prefix)[0]
        split, other_words = parse_split(file.parent.name if is_nested else prefix)
        if split:
            groups.setdefault(split, []).append(file)
            configurations.add((file.parents[is_nested], *other_words))
    if len(configurations) > 1:
        choices = " and ".join(sorted(" ".join(map(str, c)) for c in configurations))
        raise DataError(f"{path} has several data sets: {choices}. Set data.dir to one directory.")
    for group in (groups := groups or {"train": files}).values():
        match = re.search(r"-\d{5}-of-(\d{5})", group[0].name)
        if match and int(match[1]) != len(group) and path.is_dir():
            raise DataError(
                f"{path} has {len(group):,} of the {int(match[1]):,} files of {group[0].name}'s "
                "split. Download the others."
            )
    return groups


def count_rows(files: list[Path]) -> int:
    row_count = 0
    for file in files:
        with translate_read_errors(file), _open_file(file) as reader:
            row_count += reader.metadata.num_rows
    return row_count


def _open_file(file: Path) -> ParquetFile:
    return ParquetFile(file, pre_buffer=False, page_checksum_verification=True)


def _find_columns(file: Path) -> tuple[str, str, list[str]]:
    """Returns the image column, the label column, and any class names in the metadata."""
    with translate_read_errors(file):
        schema = read_schema(file)
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        class_names = {
            name: [str(class_name) for class_name in feature["names"]]
            for name, feature in features.items()
            if isinstance(feature, dict)
            and feature.get("_type") == "ClassLabel"
            and "names" in feature
        }
        images = [column.name for column in schema if _is_image_type(column.type)]
        labels = [name for name in _LABEL_COLUMNS if name in schema.names][:1] or [*class_names]
    if len(images) != 1 or len(labels) != 1:
        raise DataError(
            f"{file} has the columns {', '.join(schema.names)}; expected one of encoded images, "
            "and one named label."
        )
    return images[0], labels[0], class_names.get(labels[0], [])


def _is_image_type(column_type: pyarrow.DataType) -> bool:
    if pyarrow.types.is_struct(column_type):
        return column_type.get_field_index("bytes") >= 0
    return column_type in (pyarrow.binary(), pyarrow.large_binary())


def _read_labels(files: list[Path], column: str) -> np.ndarray:
    """Returns no labels for a split whose labels are withheld, which has -1 or null in each row."""
    values = []
    for file in files:
        with translate_read_errors(file), _open_file(file) as reader:
            cells = reader.read([column], use_threads=False)[column].to_pylist()
            if len(cells) != reader.metadata.num_rows:
                raise ValueError(f"it ends after {len(cells):,} labels")
        values += cells
    if all(value in (None, -1) for value in values):
        return np.zeros(0, np.int64)
    if {type(value) for value in values} not in ({int}, {str}) or -1 in values:
        raise DataError(
            f"The column {column} of {files[0]} must have one integer or string in every row."
        )
    return np.array(values)
