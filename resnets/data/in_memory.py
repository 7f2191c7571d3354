"""Decodes a data set of small images into memory, where it trains as CIFAR does."""

from __future__ import annotations

import functools
import hashlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from resnets.data.catalog import Shape
from resnets.data.examples import Examples
from resnets.data.file_access import check_fits_in_memory
from resnets.data.image_io import fit_image
from resnets.data.index_cache import Arrays, get_index_path, load_cached
from resnets.data.passes import map_images
from resnets.data.readers.arrays import ArrayImages
from resnets.data.streamed import Source, Subset


@dataclass(frozen=True)
class DecodedExamples(Examples):
    """Examples that keep the names and digests of their `source`, even if they were resized."""

    source: Source

    @functools.cached_property
    def image_digests(self) -> np.ndarray:
        return self.source.digests_and_labels[:, 0]

    def describe_image(self, index: int) -> str:
        return self.source.describe_image(index)

    def select(self, indices: np.ndarray) -> DecodedExamples:
        source = Subset(self.source, indices)
        return DecodedExamples(self.images[indices], self.labels[indices], source)

    def relabel(self, label_map: np.ndarray) -> DecodedExamples:
        return DecodedExamples(self.images, label_map[self.labels], self.source)


def decode_splits(
    splits: dict[str, Source], shape: Shape, directory: Path
) -> dict[str, DecodedExamples]:
    """Returns each split at `shape`. Splits that are subsets of one source share its decoding."""
    image_count = sum(map(len, splits.values()))
    check_fits_in_memory(
        image_count * math.prod(shape), f"{image_count:,} images at data.shape={shape}"
    )
    decoded: dict[int, np.ndarray] = {}
    examples = {}
    for name, split in splits.items():
        source, indices = split, np.arange(len(split))
        while isinstance(source, Subset):
            indices = source.indices[indices]
            source = source.source
        if id(source) not in decoded:
            decoded[id(source)] = _decode_source(source, shape, f"{directory.absolute()} {name}")
        images = decoded[id(source)] if source is split else decoded[id(source)][indices]
        labels = split.digests_and_labels[:, 1].astype(np.int32)
        examples[name] = DecodedExamples(images, labels, split)
    return examples


def _decode_source(source: Source, shape: Shape, cache_name: str) -> np.ndarray:
    if isinstance(source, ArrayImages) and source.images.shape[1:] == shape:
        return source.images
    digests = source.digests_and_labels[:, 0]

    def decode_images() -> Arrays:
        images = np.empty((len(source), *shape), np.uint8)
        results = map_images(lambda i: fit_image(source[i][0], shape), len(source), "Loading")
        for index, image in enumerate(results):
            images[index] = image
        return {"digests": digests, "images": images}

    # The name omits the content, so that a changed data set replaces its old file.
    key = hashlib.sha256(os.fsencode(f"{cache_name} {shape}")).hexdigest()[:12]
    file = get_index_path(f"pixels-{key}.npz")
    return load_cached(file, decode_images, lambda a: np.array_equal(a["digests"], digests))[
        "images"
    ]
