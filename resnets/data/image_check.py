"""Decodes every image of a data set once, to hash it and to report unusable ones."""

import contextlib
import hashlib
import os
import statistics
from collections.abc import Callable

import numpy as np
from PIL import Image

from resnets.data.examples import compute_image_digest
from resnets.data.file_access import write_atomically
from resnets.data.image_io import LOW_RANGE_ADVICE, MIN_16_BIT_PEAK
from resnets.data.index_cache import get_index_path
from resnets.data.passes import map_images
from resnets.errors import DataError

_MAX_REPORTED_ERRORS = 20


def hash_images(
    open_image: Callable[[int], Image.Image], describe_image: Callable[[int], str], count: int
) -> np.ndarray:
    """Returns the digest of each image's pixels. `open_image` must not check an image's range."""

    def hash_image(index: int) -> tuple[int, int | None, str]:
        try:
            image = open_image(index)
        except DataError as error:
            return 0, None, str(error)
        return compute_image_digest(image.tobytes()), image.info["peak"], ""

    results = list(map_images(hash_image, count, "Checking"))
    if errors := {describe_image(i): error for i, (_, _, error) in enumerate(results) if error}:
        raise DataError(_report_unreadable_images(errors))
    peaks = {index: peak for index, (_, peak, _) in enumerate(results) if peak}
    if peaks and statistics.median_high(peaks.values()) < MIN_16_BIT_PEAK:
        darkest = describe_image(min(peaks, key=peaks.__getitem__))
        raise DataError(f"Images such as {darkest} have {LOW_RANGE_ADVICE}")
    return np.array([digest for digest, _, _ in results], np.int64)


def _report_unreadable_images(errors: dict[str, str]) -> str:
    lines = list(errors.values())
    summary = f"Repair or remove the unreadable images ({len(errors):,} in total)."
    if len(errors) > _MAX_REPORTED_ERRORS:
        content = b"".join(os.fsencode(name) + b"\n" for name in errors)
        file = get_index_path(f"unreadable-{hashlib.sha256(content).hexdigest()[:12]}.txt")
        with contextlib.suppress(OSError):  # Without the file, the message names them all.
            write_atomically(file, content)
            lines, summary = lines[:_MAX_REPORTED_ERRORS], f"{summary} {file} lists them."
    return "\n".join([*lines, summary])
