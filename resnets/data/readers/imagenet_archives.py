"""Reads ILSVRC 2012's two official tar archives through an index, without unpacking them."""

import functools
import hashlib
import tarfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from resnets.data.catalog import IMAGENET_CLASSES
from resnets.data.file_access import translate_read_errors
from resnets.data.index_cache import load_index
from resnets.data.passes import track_progress
from resnets.data.readers.shards import ShardedImages, TarShard
from resnets.data.streamed import Collection, Source
from resnets.errors import DataError

ARCHIVES = {"train": "ILSVRC2012_img_train.tar", "test": "ILSVRC2012_img_val.tar"}
MAX_ARCHIVE_BYTES = 10**12  # The official training archive has about 150 GB.


def read_synsets(file_name: str = "labels.txt") -> list[str]:
    """Returns the WordNet id of each class or, from validation_labels.txt, of each test image."""
    import tensorflow_datasets as tfds  # TFDS is slow to import.

    return tfds.core.tfds_path(f"datasets/imagenet2012/{file_name}").read_text().split()


def are_all_synsets(class_names: Sequence[str]) -> bool:
    return len(class_names) == IMAGENET_CLASSES and list(class_names) == read_synsets()


def get_class_names() -> tuple[str, ...]:
    from tensorflow_datasets.datasets.siscore.labels import IMAGENET_LABELS_LIST

    return tuple(IMAGENET_LABELS_LIST)


def read_collection(directory: Path) -> Collection:
    splits: dict[str, Source] = {}
    checksum = hashlib.sha256()
    for split, name in ARCHIVES.items():
        path = directory / name
        if split == "test" or path.exists():  # Evaluation does not need the training archive.
            members = load_index([path], functools.partial(_index_archive, path))
            splits[split] = ShardedImages([TarShard(path, members)], [len(members)])
            checksum.update(members[:, 1:].astype("<i8").tobytes())
    return Collection(get_class_names(), splits, checksum.hexdigest()[:16], directory)


def _index_archive(path: Path) -> np.ndarray:
    """The training archive has one inner archive per class; the other has numbered images."""
    if path.stat().st_size > MAX_ARCHIVE_BYTES:
        raise DataError(f"{path} exceeds the limit of 1 TB, so it is not the official archive.")
    labels = {synset: label for label, synset in enumerate(read_synsets())}
    test_synsets, rows = read_synsets("validation_labels.txt"), []
    with translate_read_errors(path), tarfile.open(path, "r:") as archive:
        members = _list_files(archive)
        for member in track_progress(members, len(members), "Indexing", f"files in {path.name}"):
            name = PurePosixPath(member.name)
            if name.suffix == ".tar":
                with tarfile.open(fileobj=archive.extractfile(member), mode="r:") as inner:
                    images = _list_files(inner)
                start, label = member.offset_data, labels[name.stem]
            else:
                image_number = int(name.stem.rpartition("_")[2])
                images, start, label = [member], 0, labels[test_synsets[image_number - 1]]
            rows.append(np.array([(start + i.offset_data, i.size, label) for i in images]))
        return np.concatenate(rows)


def _list_files(archive: tarfile.TarFile) -> list[tarfile.TarInfo]:
    members = archive.getmembers()
    # `tarfile` treats a damaged or missing header as the end. The real end is a block of zeros.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"no header follows {members[-1].name}")
    return sorted(filter(tarfile.TarInfo.isfile, members), key=lambda member: member.name)
