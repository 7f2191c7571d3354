"""Labelled images in memory, and the checks of their content."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from resnets.data.catalog import CIFAR100_SUPERCLASSES, DatasetInfo
from resnets.errors import DataError

_CIFAR10_FINGERPRINT = "9f8f6f8c93d09189"
_CIFAR100_CHANNEL_MEANS = (129.3042, 124.0700, 112.4341)
# The SHA-1 of the official train.bin and test.bin, as MXNet Gluon's CIFAR100 data set lists them.
_CIFAR100_SHA1 = {
    "train": "e207cd2e05b73b1393c74c7f5e7bea451d63e08e",
    "test": "8fb6623e830365ff53cf14adec797474f5478006",
}


def compute_image_digest(content: bytes) -> int:
    """Returns a 56-bit hash of an image's pixels or file, which fits an int64 array."""
    return int.from_bytes(hashlib.sha256(content).digest()[:7])


@dataclass(frozen=True)
class Examples:
    images: np.ndarray  # The dtype is uint8, and the layout NHWC.
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: np.ndarray | slice) -> Examples:
        return Examples(self.images[indices], self.labels[indices])

    @functools.cached_property
    def digests(self) -> np.ndarray:
        """Has one hash per example, of its pixels and label."""
        pairs = zip(self.images, self.labels.tolist(), strict=True)
        hashes = [hashlib.sha256(image.tobytes() + b"%d" % n).digest() for image, n in pairs]
        return np.array(hashes, "S32")

    @functools.cached_property
    def image_digests(self) -> np.ndarray:
        """Has one hash per image, which ignores its label."""
        return np.array([compute_image_digest(image.tobytes()) for image in self.images], np.int64)

    def describe_image(self, index: int) -> str:
        return f"image {index}"

    def select(self, indices: np.ndarray) -> Examples:
        return self[indices]

    def relabel(self, label_map: np.ndarray) -> Examples:
        return Examples(self.images, label_map[self.labels])


Splits = dict[str, Examples]


def index_labels(
    labels: dict[str, np.ndarray], class_names: Sequence[str], origin: object
) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
    """Returns the class names, and each split's integer or string labels as indices into them.

    Without `class_names`, the classes are the distinct training labels in ascending order.
    """
    kinds = {array.dtype.kind == "U" for array in labels.values()}
    if len(kinds) > 1:
        raise DataError(f"{origin} has string labels in one split, and integers in another.")
    values: Sequence[str | int]
    if class_names:
        values = class_names if any(kinds) else range(len(class_names))
        problem = f"is not one of its {len(class_names):,} named classes"
    else:
        values = np.unique(labels.get("train", np.concatenate([*labels.values()]))).tolist()
        problem = "has no training images"
    indices = {value: index for index, value in enumerate(values)}
    indexed = {}
    for split, array in labels.items():
        try:
            indexed[split] = np.array([indices[value] for value in array.tolist()], np.int32)
        except KeyError as error:
            raise DataError(f"{origin} has the {split} label {error}, which {problem}.") from None
    return tuple(class_names or map(str, values)), indexed


def compute_fingerprint(splits: Splits) -> str:
    """Hashes every pixel and label, independently of the examples' order."""
    digests = b"".join(np.sort(splits[name].digests).tobytes() for name in sorted(splits))
    return hashlib.sha256(digests).hexdigest()[:16]


def check_splits(splits: Splits, info: DatasetInfo, origin: object) -> None:
    class_count = len(info.class_names)
    for name, size in info.sizes.items():
        examples, expected = splits[name], (size, *info.image_shape)
        if examples.images.shape != expected or examples.labels.shape != (size,):
            raise DataError(
                f"{origin} has {len(examples):,} {name} labels and images of shape "
                f"{examples.images.shape}; expected {expected}."
            )
        if examples.labels.min() < 0 or examples.labels.max() >= class_count:
            raise DataError(f"{origin} has {name} labels outside 0 to {class_count - 1}.")


def is_official(splits: Splits, info: DatasetInfo) -> bool:
    """Checks every pixel and label. CIFAR-100 must also be in its official order."""
    if info.name == "cifar100":
        checksums = {name: _compute_cifar100_sha1(split, info) for name, split in splits.items()}
        return checksums == _CIFAR100_SHA1
    return info.name != "cifar10" or compute_fingerprint(splits) == _CIFAR10_FINGERPRINT


def is_valid_download(splits: Splits, info: DatasetInfo) -> bool:
    """Accepts any order of examples, so CIFAR-100 is checked by class sizes and channel means."""
    if info.name != "cifar100":
        return is_official(splits, info)
    is_balanced = all((np.bincount(s.labels) == len(s) // 100).all() for s in splits.values())
    means = splits["train"].images.mean(0).mean((0, 1))
    return is_balanced and np.allclose(means, _CIFAR100_CHANNEL_MEANS, rtol=0, atol=1e-3)


def _compute_cifar100_sha1(examples: Examples, info: DatasetInfo) -> str:
    """Hashes the binary format's records: coarse label, fine label, then the three planes."""
    coarse_labels = {
        name: label for label, names in enumerate(CIFAR100_SUPERCLASSES) for name in names.split()
    }
    checksum = hashlib.sha1(usedforsecurity=False)
    for image, label in zip(examples.images, examples.labels.tolist(), strict=True):
        checksum.update(bytes([coarse_labels[info.class_names[label]], label]))
        checksum.update(image.transpose(2, 0, 1).tobytes())
    return checksum.hexdigest()
