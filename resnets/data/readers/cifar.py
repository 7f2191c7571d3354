"""Reads CIFAR's official binary and Python versions, from directories or archives."""

import itertools
import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from resnets.data.catalog import DatasetInfo
from resnets.data.examples import Examples, Splits
from resnets.data.file_access import translate_read_errors
from resnets.data.readers import safe_pickle
from resnets.errors import DataError

MAX_FILE_BYTES = 512 * 2**20  # The largest official archive unpacks to under 200 MB.
_IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class _Layout:
    archives: dict[str, str]  # Maps an archive's stem to the directory inside it.
    batches: dict[str, list[str]]  # The binary version appends ".bin" to these file names.
    label_key: str
    label_bytes: int  # The last of these bytes is the class label.

    def list_file_names(self, suffix: str) -> list[str]:
        return [batch + suffix for batches in self.batches.values() for batch in batches]


_LAYOUTS = {
    "cifar10": _Layout(
        {"cifar-10-binary": "cifar-10-batches-bin", "cifar-10-python": "cifar-10-batches-py"},
        {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]},
        label_key="labels",
        label_bytes=1,
    ),
    "cifar100": _Layout(
        {"cifar-100-binary": "cifar-100-binary", "cifar-100-python": "cifar-100-python"},
        {"train": ["train"], "test": ["test"]},
        label_key="fine_labels",
        label_bytes=2,
    ),
}


def describe_files(info: DatasetInfo) -> str:
    return ", ".join(
        f"{name}, {stem}.tar.gz" for stem, name in _LAYOUTS[info.name].archives.items()
    )


def find_files(path: Path, info: DatasetInfo) -> list[Path]:
    """Returns the batch files or the one archive at or just below `path`, or an empty list."""
    if path.is_file():
        return [path]
    layout = _LAYOUTS[info.name]
    # Some file managers unpack an archive into a directory with the archive's name.
    nested = [f"{stem}/{name}" for stem, name in layout.archives.items()]
    for directory, suffix in itertools.product(
        ["", *layout.archives.values(), *nested], (".bin", "")
    ):
        files = [path / directory / name for name in layout.list_file_names(suffix)]
        if any(file.is_file() for file in files):
            return [file for file in files if file.is_file()]
    archives = (path / (stem + end) for stem in layout.archives for end in (".tar.gz", ".tar"))
    return [archive for archive in archives if archive.is_file()][:1]


def read_splits(files: list[Path], info: DatasetInfo) -> Splits:
    layout = _LAYOUTS[info.name]
    for file in files:
        _check_size(file, file.stat().st_size)
    if files[0].name.removesuffix(".bin") in layout.list_file_names(""):
        origin, contents = files[0].parent, {file.name: file.read_bytes() for file in files}
    else:
        origin, contents = files[0], _read_archive(files[0], layout)

    suffix = ".bin" if any(name.endswith(".bin") for name in contents) else ""
    if missing := [name for name in layout.list_file_names(suffix) if name not in contents]:
        raise DataError(f"{origin} is not a complete {info.name}: it lacks {', '.join(missing)}.")
    splits = {}
    for split, batches in layout.batches.items():
        paths = [origin / (batch + suffix) for batch in batches]
        batch_size = info.sizes[split] // len(batches)
        parsed = [_parse_batch(path, contents[path.name], layout, batch_size) for path in paths]
        planes, labels = (np.concatenate(arrays) for arrays in zip(*parsed, strict=True))
        images = planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        splits[split] = Examples(np.ascontiguousarray(images), labels.astype(np.int32))
    return splits


def _check_size(file: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise DataError(f"{file} exceeds the limit of {MAX_FILE_BYTES >> 20} MiB for a CIFAR file.")


def _read_archive(path: Path, layout: _Layout) -> dict[str, bytes]:
    """Reads the batch files into memory, so that no path from the archive is written to."""
    batch_names, contents = layout.list_file_names(""), {}
    with translate_read_errors(path), tarfile.open(path) as archive:
        for member in archive:
            _check_size(path, member.offset_data + member.size)  # The unpacked size so far.
            name = PurePosixPath(member.name).name
            is_batch = member.isfile() and name.removesuffix(".bin") in batch_names
            if is_batch and (file := archive.extractfile(member)):
                contents[name] = file.read()
        archive.fileobj.read(2**20)  # This reaches gzip's checksum, after the closing blocks.
    return contents


def _parse_batch(
    path: Path, content: bytes, layout: _Layout, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `size` rows of colour planes, and their labels."""
    with translate_read_errors(path):
        if path.suffix == ".bin":
            if len(content) != (expected := size * (layout.label_bytes + _IMAGE_BYTES)):
                raise ValueError(f"it has {len(content):,} bytes; expected {expected:,}")
            records = np.frombuffer(content, np.uint8).reshape(size, -1)
            return records[:, layout.label_bytes :], records[:, layout.label_bytes - 1]
        batch = safe_pickle.load_dict(content)
        planes, labels = batch["data"], np.array(batch[layout.label_key], np.int32)
        if (planes.shape, planes.dtype, labels.shape) != ((size, _IMAGE_BYTES), np.uint8, (size,)):
            raise ValueError(f"it has {planes.shape} {planes.dtype} and {labels.size} labels")
        return planes, labels
