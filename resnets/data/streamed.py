"""Data sets that stay on disk, and whose images are decoded on demand."""

from __future__ import annotations

import random
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from resnets.data.examples import Examples
from resnets.data.parallel_map import map_in_batches
from resnets.data.resize_crop import ResizeAndCrop

_HASH_MULTIPLIER = 2_654_435_761  # Knuth's multiplicative hash.


class Source(Protocol):
    """Labelled RGB images of any size, with thread-safe random access.

    Decoding processes get a copy through cloudpickle, so it must not hold an open file, and its
    module must not import JAX.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Image.Image, int]: ...

    def describe_image(self, index: int) -> str: ...

    @property
    def digests_and_labels(self) -> np.ndarray:
        """Has shape (N, 2). A digest covers an image file's pixels, or a record's encoded bytes."""


@dataclass(frozen=True)
class Collection:
    """The classes and splits that a reader finds.

    The keys of `splits` are "train", "test", "validation" and, for all images of a directory
    that has no splits, "unsplit". If `is_directory_tree`, `fingerprint` covers every pixel, and
    the labels only number the sorted class names. Otherwise it covers sizes and labels.
    """

    class_names: tuple[str, ...]
    splits: dict[str, Source]
    fingerprint: str
    directory: Path
    is_directory_tree: bool = False


@dataclass(frozen=True)
class Subset:
    source: Source
    indices: np.ndarray
    label_map: np.ndarray | None = None  # Maps the labels that `__getitem__` returns.

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        image, label = self.source[int(self.indices[index])]
        return image, label if self.label_map is None else int(self.label_map[label])

    def describe_image(self, index: int) -> str:
        return self.source.describe_image(int(self.indices[index]))

    @property
    def digests_and_labels(self) -> np.ndarray:
        return self.source.digests_and_labels[self.indices]


@dataclass(frozen=True)
class StreamedExamples:
    """A split on disk. Indexing it with a slice or an array returns centre crops as `Examples`."""

    source: Source
    resize_and_crop: ResizeAndCrop

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, indices: np.ndarray | slice) -> Examples:
        return next(self.iterate_test_batches([np.arange(len(self))[indices]], 1))

    @property
    def image_digests(self) -> np.ndarray:
        return self.source.digests_and_labels[:, 0]

    def describe_image(self, index: int) -> str:
        return self.source.describe_image(index)

    def select(self, indices: np.ndarray) -> StreamedExamples:
        return replace(self, source=Subset(self.source, indices))

    def relabel(self, label_map: np.ndarray) -> StreamedExamples:
        return replace(self, source=Subset(self.source, np.arange(len(self)), label_map))

    def iterate_test_batches(self, batches: Sequence[np.ndarray], crops: int) -> Iterator[Examples]:
        """Yields a batch for each array of indices. Only the last may be shorter than the first."""

        def read_example(index: int) -> tuple[np.ndarray, int]:
            image, label = self.source[index]
            return self.resize_and_crop.transform_for_testing(image, crops), label

        indices = np.concatenate(batches).tolist()
        return map_in_batches(read_example, indices, len(batches[0]), _stack_examples)

    def iterate_training_batches(
        self, seed: int, batch_size: int, steps: range, rows: np.ndarray
    ) -> Generator[Examples]:
        """Yields the `rows` of each step's batch. An example depends only on seed, step and row."""
        import grain  # Grain is slow to import.

        # Grain shuffles with seed + epoch, so consecutive seeds would share their permutations.
        order: Any = grain.MapDataset.range(len(self)).shuffle(seed * _HASH_MULTIPLIER % 2**32)
        order = order.repeat()

        def read_example(index: int) -> tuple[np.ndarray, int]:
            step, row = divmod(index, len(rows))
            position = step * batch_size + int(rows[row])
            image, label = self.source[order[position]]
            rng = random.Random(seed << 64 | position)
            return self.resize_and_crop.transform_for_training(rng, image), label

        indices = range(steps.start * len(rows), steps.stop * len(rows))
        return map_in_batches(read_example, indices, len(rows), _stack_examples)


def _stack_examples(examples: Iterable[tuple[np.ndarray, int]]) -> Examples:
    images, labels = zip(*examples, strict=True)
    return Examples(np.stack(images), np.array(labels, np.int32))
