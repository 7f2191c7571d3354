"""Reads a directory that has one subdirectory of images per class."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from resnets import console
from resnets.data import image_io
from resnets.data.catalog import count_held_out
from resnets.data.image_check import hash_images
from resnets.data.index_cache import load_index
from resnets.data.readers.directory_layout import Layout, Listing, read_layout
from resnets.data.streamed import Collection, Source

_SIZE_SAMPLE_COUNT = 100


@dataclass(frozen=True)
class Files:
    paths: list[str]
    labels: np.ndarray
    image_digests: np.ndarray
    apply_exif: bool = True

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        path = self.paths[index]
        image = image_io.open_image(path, apply_exif=self.apply_exif, check_range=False)
        return image, int(self.labels[index])

    def describe_image(self, index: int) -> str:
        return self.paths[index]

    @property
    def digests_and_labels(self) -> np.ndarray:
        return np.stack([self.image_digests, self.labels], 1)

    def sample_sizes(self) -> list[tuple[int, int]]:
        """The sample is spaced by file size, so that it does not depend on the files' names."""
        paths = sorted(filter(os.path.exists, self.paths), key=os.path.getsize)
        return image_io.read_image_sizes(paths[:: 1 + len(paths) // _SIZE_SAMPLE_COUNT])


def list_class_names(root: Path) -> tuple[str, ...]:
    return read_layout(root).class_names


def read_collection(
    root: Path, layout: Layout, verify: bool = True, apply_exif: bool = True
) -> Collection:
    """Orders and splits images by their pixels, so that no file name or format changes a run.

    Without `verify`, no image is decoded, and only the classes and split sizes are meaningful.
    """
    listings = dict(layout.splits)
    paths = [path for listing in listings.values() for files in listing.values() for path in files]
    hashes = np.arange(len(paths))
    if verify:
        for warning in layout.warnings:
            console.log_warning(warning)
        hashes = load_index(paths, lambda: _hash_images(paths), "files-")
    digests = dict(zip(paths, hashes.tolist(), strict=True))
    labels = {name: label for label, name in enumerate(layout.class_names)}
    if listings.keys() <= {"train", "unsplit"}:
        listings = _hold_out_test_images(*listings.values(), digests=digests)
    elif "test" not in listings:
        listings["test"] = listings.pop("validation")

    checksum = hashlib.sha256(repr(list(labels)).encode())
    splits: dict[str, Source] = {}
    for split, listing in listings.items():
        rows = sorted(
            (digests[path], labels[name], path) for name in listing for path in listing[name]
        )
        keys = np.array([row[:2] for row in rows], "<i8").reshape(-1, 2)
        checksum.update(keys.tobytes())
        splits[split] = Files([row[2] for row in rows], keys[:, 1], keys[:, 0], apply_exif)
    return Collection(
        tuple(labels), splits, checksum.hexdigest()[:16], root, is_directory_tree=True
    )


def _hold_out_test_images(listing: Listing, *, digests: dict[str, int]) -> dict[str, Listing]:
    train, test = {}, {}
    for name, paths in listing.items():
        paths.sort(key=digests.__getitem__)
        test_count = min(count_held_out(len(paths)), len(paths) - 1)
        test[name], train[name] = paths[:test_count], paths[test_count:]
    return {"train": train, "test": test, "unsplit": listing}


def _hash_images(paths: list[str]) -> np.ndarray:
    """EXIF rotations are always applied here, as the fingerprints of stored runs require."""
    return hash_images(
        lambda index: image_io.open_image(paths[index], check_range=False),
        paths.__getitem__,
        len(paths),
    )
