"""Assembles a data set's splits, and removes the images that occur in two of them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from resnets import console
from resnets.data import cache, in_memory, sources
from resnets.data.catalog import (
    CATALOG,
    IMAGENET,
    IMAGENET_SIZES,
    Shape,
    count_training_images,
)
from resnets.data.examples import Examples, compute_fingerprint, is_official
from resnets.data.readers import imagenet_archives
from resnets.data.resize_crop import ResizeAndCrop
from resnets.data.streamed import Collection, StreamedExamples

Split = Examples | StreamedExamples
_MAX_NAMED_DUPLICATES = 5
_MAX_NAMED_CLASSES = 20
_NOT_COMPARABLE = "Results are not comparable with published ones."


@dataclass(frozen=True)
class Dataset:
    """A data set's splits. No image occurs in two of them, unless `is_benchmark` is set.

    A slice of a split has uint8 `images` of shape (N, H, W, C) and int32 `labels` of shape (N,).

    Example:
        >>> resnets.load_data("quickstart").test[:8].images.shape
        (8, 8, 8, 1)
    """

    train: Split
    test: Split
    validation: Split | None
    class_names: tuple[str, ...]
    fingerprint: str
    is_official: bool
    directory: Path
    is_benchmark: bool  # Official CIFAR and ImageNet keep their test split, duplicates included.
    unsplit: Split | None = None  # All images of a directory that has no splits.
    has_label_order: bool = True  # False if the labels only number sorted directory names.

    @property
    def scored_splits(self) -> dict[str, Split]:
        return {"test": self.test} | ({"validation": self.validation} if self.validation else {})

    def describe(self) -> str:
        """Returns the classes and the size of each split, as text for the terminal."""
        splits = {"training": self.train, "validation": self.validation, "test": self.test}
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
        if isinstance(self.train, Examples):
            labels = self.train.labels
            pipeline = "in memory at {}×{}".format(*self.train.images.shape[1:3])
        else:
            labels, side = (
                self.train.source.digests_and_labels[:, 1],
                self.train.resize_and_crop.size,
            )
            pipeline = f"streamed and resized to {side}×{side}"
        counts = np.bincount(labels, minlength=len(self.class_names)).tolist()
        entries = [
            f"{name if name.isprintable() else repr(name)} ({count:,})"
            for name, count in zip(self.class_names, counts, strict=True)
        ]
        if len(entries) > _MAX_NAMED_CLASSES:
            remainder = counts[_MAX_NAMED_CLASSES // 2 :]
            entries[_MAX_NAMED_CLASSES // 2 :] = [
                f"and {len(remainder):,} more ({min(remainder):,} to {max(remainder):,} each)"
            ]
        classes = f"{len(counts):,} classes, with their training images: {', '.join(entries)}"
        return f"{sizes} images, {pipeline}\n{classes}"

    def matches_fingerprint(self, stored_fingerprint: str | None) -> bool:
        """Also accepts the part before the hyphen, which is all that release 0.4.0 stored."""
        return stored_fingerprint in (self.fingerprint, self.fingerprint.partition("-")[0])


def open_dataset(
    name: str,
    directory: str | None,
    validation: bool,
    transform: Shape | ResizeAndCrop,
    for_evaluation: bool = False,
) -> Dataset:
    """Opens a data set in memory if `transform` is a shape, and otherwise for streaming.

    Data `for_evaluation` may have any format whatever its `name`, one class, and no training split.
    """
    if name in CATALOG and (not for_evaluation or cache.find_source(CATALOG[name], directory)):
        return load_dataset(name, directory, validation)
    collection = sources.open_collection(name, directory, validation, for_evaluation)
    used = {key: s for key, s in collection.splits.items() if validation or key != "validation"}
    splits: Mapping[str, Split]
    if isinstance(transform, ResizeAndCrop):
        splits = {key: StreamedExamples(source, transform) for key, source in used.items()}
    else:
        used = {key: source for key, source in used.items() if for_evaluation or key != "unsplit"}
        splits = in_memory.decode_splits(used, transform, collection.directory)
    return _remove_duplicates(_assemble_dataset(name, collection, splits, validation))


def load_dataset(name: str, directory: str | None = None, validation: bool = False) -> Dataset:
    """Loads digits or CIFAR into memory. Test images keep their source's order."""
    info = CATALOG[name]
    splits, cache_directory = cache.load_splits(info, directory)
    if not (official := is_official(splits, info)):
        console.log_warning(
            f"{directory or cache_directory} has the format of {name} but other pixels or labels, "
            f"so its checksum is not the official one. {_NOT_COMPARABLE}"
        )
    # Copies of a data set differ in order. Sorting by content makes them all give the same run.
    train = splits["train"][np.argsort(splits["train"].digests, kind="stable")]
    validation_size = len(train) - count_training_images(len(train), validation)
    dataset = Dataset(
        train=train[validation_size:],
        test=splits["test"],
        validation=train[:validation_size] or None,
        class_names=info.class_names,
        fingerprint=compute_fingerprint(splits),
        is_official=official,
        directory=cache_directory,
        is_benchmark=official,
    )
    return _remove_duplicates(dataset)


def _assemble_dataset(
    name: str, collection: Collection, splits: Mapping[str, Split], validation: bool
) -> Dataset:
    train_size = len(splits["train"]) + (len(splits["validation"]) if validation else 0)
    sizes = {"train": train_size, "test": len(splits["test"])}
    is_complete = all(sizes[split] in (0, size) for split, size in IMAGENET_SIZES.items())
    if name == IMAGENET and not is_complete:
        console.log_warning(
            f"{collection.directory} has {sizes['train']:,} training and {sizes['test']:,} "
            f"validation images, which is not the whole of ImageNet. {_NOT_COMPARABLE}"
        )
    has_synsets = imagenet_archives.are_all_synsets(collection.class_names)
    class_names = imagenet_archives.get_class_names() if has_synsets else collection.class_names
    return Dataset(
        train=splits["train"],
        test=splits["test"],
        validation=splits["validation"] if validation else None,
        class_names=class_names,
        fingerprint=_compute_collection_fingerprint(collection, class_names, validation),
        is_official=name != IMAGENET or is_complete,
        directory=collection.directory,
        is_benchmark=name == IMAGENET and is_complete,
        unsplit=splits.get("unsplit"),
        has_label_order=has_synsets or not collection.is_directory_tree,
    )


def drop_images(split: Split, digests: np.ndarray) -> Split:
    """Returns `split` without the images whose digest is in `digests`."""
    is_dropped = np.isin(split.image_digests, digests)
    return split.select(np.flatnonzero(~is_dropped)) if is_dropped.any() else split


def _compute_collection_fingerprint(
    collection: Collection, class_names: tuple[str, ...], validation: bool
) -> str:
    """Covers every image and label. The reader's fingerprint is a prefix, for 0.4.0's runs."""
    if collection.is_directory_tree:
        return collection.fingerprint
    checksum = hashlib.sha256(repr(class_names).encode())
    for name in ("train", "test", "validation") if validation else ("train", "test"):
        checksum.update(name.encode())
        checksum.update(collection.splits[name].digests_and_labels.T.astype("<i8").tobytes())
    return f"{collection.fingerprint}-{checksum.hexdigest()[:16]}"


def _remove_duplicates(dataset: Dataset) -> Dataset:
    """Drops an image that is in two splits from the scored one, which leaves training unchanged.

    If that would empty the scored split, the image is dropped from the training split.
    """
    splits, fingerprint = {"train": dataset.train, **dataset.scored_splits}, dataset.fingerprint
    for scored, other in ("test", "train"), ("validation", "train"), ("validation", "test"):
        if scored not in splits or (scored == "test" and dataset.is_benchmark):
            continue
        digests, other_digests = splits[scored].image_digests, splits[other].image_digests
        if not len(indices := np.flatnonzero(np.isin(digests, other_digests))):
            continue
        reduced = "train" if other == "train" and len(indices) == len(digests) else scored
        lines = [
            f"{len(indices):,} of {len(digests):,} {scored} images are also in the {other} "
            f"split. They are excluded from the {reduced} split. They include:"
        ]
        for index in indices[:_MAX_NAMED_DUPLICATES].tolist():
            original = splits[other].describe_image(int(np.argmax(other_digests == digests[index])))
            lines.append(f"  {scored} {splits[scored].describe_image(index)} = {other} {original}")
        console.log_warning("\n".join(lines))
        splits[reduced] = drop_images(splits[reduced], digests[indices])
        if reduced == "train":  # A 0.4.0 run trained on these images, so it must not match.
            fingerprint = hashlib.sha256(fingerprint.encode()).hexdigest()[:16]
    train, test, validation = splits["train"], splits["test"], splits.get("validation") or None
    return replace(dataset, train=train, test=test, validation=validation, fingerprint=fingerprint)
