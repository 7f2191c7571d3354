"""Finds image files, and decodes any common mode and orientation into 8-bit pixels."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NoReturn

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from resnets.data.catalog import Shape
from resnets.errors import DataError

type ImageFile = str | os.PathLike[str] | IO[bytes]

MAX_PIXELS = 80_000_000
MIN_16_BIT_PEAK = 4096  # Smaller values keep at most 16 grey levels in 8 bits.
LOW_RANGE_ADVICE = (
    f"16 bits but no value of {MIN_16_BIT_PEAK:,} or more, which would be nearly black. Multiply "
    "the values to span 0 to 65,535 (by 16 for 12-bit data), or save them with 8 bits."
)
_MIN_WHITE = 224
# Pillow cannot read HEIC. It is listed so that such a file is reported instead of skipped.
_FORMATS = "jpg jpeg jfif png bmp gif tif tiff webp avif ppm pgm heic"
_SUFFIXES = tuple(f".{name}" for name in _FORMATS.split())
# Each set of files marks a run, a study or a virtual environment, whose images are not data.
_NON_DATA_MARKERS = [
    {"config.backup.json"},
    {"config.json", "preprocessing.npz"},
    {"study.json", "report.png"},
    {"pyvenv.cfg"},
]
OUTPUT_RECORD = ".resnets-outputs"  # Each line has the checksum and the name of an output file.
_TRANSPOSES = {  # The keys are EXIF orientations.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow's limit of 1 MB on a PNG's decompressed metadata refuses some colour profiles.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 32 * 2**20)


def list_images(directory: str | os.PathLike[str]) -> list[str]:
    return list(iterate_images(Path(directory)))


def iterate_images(root: Path) -> Iterator[str]:
    """Yields the image files at any depth, except hidden ones and those that resnets wrote."""
    for directory, children, files in root.walk(
        on_error=_raise_listing_error, follow_symlinks=True
    ):
        if directory.is_symlink() and directory.parent.resolve().is_relative_to(
            directory.resolve()
        ):
            raise DataError(f"{directory} links to a directory that contains it. Remove the link.")
        if any(marker.issubset(files) for marker in _NON_DATA_MARKERS):
            children.clear()
            continue
        children[:] = sort_visible(children)
        record = (directory / OUTPUT_RECORD).read_bytes() if OUTPUT_RECORD in files else b""
        outputs = {os.fsdecode(line).partition("  ")[2] for line in record.splitlines()}
        for name in sort_visible(set(files) - outputs):
            if name.lower().endswith(_SUFFIXES):
                yield os.path.join(directory, name)
            else:
                _check_link(os.path.join(directory, name))


def list_subdirectories(directory: Path) -> list[Path]:
    _, children, files = next(os.walk(directory, onerror=_raise_listing_error))
    for name in sort_visible(files):
        if not name.lower().endswith(_SUFFIXES):
            _check_link(os.path.join(directory, name))
    return [directory / name for name in sort_visible(children)]


def sort_visible(names: Iterable[str]) -> list[str]:
    return sorted(n for n in names if not n.startswith(".") and n not in ("__MACOSX", "@eaDir"))


def _check_link(path: str) -> None:
    """A broken link is listed as a file, although it may stand for a whole class or split."""
    if os.path.islink(path) and not os.path.exists(path):
        raise DataError(f"{path} is a broken link to {os.readlink(path)}. Repair or remove it.")


def _raise_listing_error(error: OSError) -> NoReturn:
    raise DataError(f"Cannot list {error.filename}: {error.strerror}.")


def read_image_sizes(files: Iterable[ImageFile]) -> list[tuple[int, int]]:
    """Returns the height and width in each readable header, without decoding any pixels."""
    sizes = []
    for file in files:
        try:
            with Image.open(file) as image:
                # A PNG's `getexif` would decode it, to look for metadata after the pixels.
                orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
                sizes.append(image.size if orientation in (5, 6, 7, 8) else image.size[::-1])
        except Exception:  # The check of every image reports it.
            continue
    return sizes


def open_image(
    file: ImageFile,
    channels: int = 3,
    name: str = "",
    apply_exif: bool = True,
    check_range: bool = True,
) -> Image.Image:
    """Returns an 8-bit RGB or grey image.

    Published data sets are read without `apply_exif`, as their published results ignore EXIF.
    A data set's range is judged as a whole, without `check_range`, as one image may be dark.
    """
    path = name or file
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return convert_image(image, channels, str(path), apply_exif, check_range)
    except Image.DecompressionBombError:
        raise DataError(f"The image {path} is past the limit of {MAX_PIXELS:,} pixels.") from None
    except DataError:
        raise
    except Exception as error:  # Pillow's decoders have no common exception type.
        raise DataError(f"Cannot read the image {path}: {error}") from None


def convert_image(
    image: Image.Image,
    channels: int = 3,
    name: str = "in memory",
    apply_exif: bool = True,
    check_range: bool = True,
) -> Image.Image:
    """As `open_image`. For a 16-bit image, the result's `info["peak"]` is its largest value."""
    raw_modes = str([tile[3] for tile in getattr(image, "tile", ())])  # Loading clears the tiles.
    is_tiff = image.format == "TIFF"
    image.load()
    # `exif_transpose` would rewrite the other tags, and fail on one of the wrong type.
    orientation = image.getexif().get(ExifTags.Base.Orientation) if apply_exif else None
    if image.mode == "F":
        raise DataError(f"The image {name} has floats of unknown range. Save it with 8 bits.")
    if orientation in _TRANSPOSES:
        image = image.transpose(_TRANSPOSES[orientation])

    peak = None
    if image.mode.startswith("I"):  # Pillow's `convert` would clip 16 bits, not scale them.
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65_535:
            raise DataError(
                f"The image {name} has values outside 0 to 65,535. Save it with 8 bits."
            )
        peak = _find_peak(values, 65_535)
        image = Image.fromarray(np.rint(values / 257).astype(np.uint8))
    elif re.search(";16[BLN]", raw_modes):  # Pillow keeps only the high byte of 16-bit colours.
        peak = 256 * _find_peak(np.asarray(image.convert("RGB")), 255) + 255
    if check_range and peak and peak < MIN_16_BIT_PEAK:
        raise DataError(f"The image {name} has {LOW_RANGE_ADVICE}")

    if image.has_transparency_data:
        image = image.convert("RGBA")
        if not _has_data_in_alpha(image, is_tiff):
            image = _composite_image(image)
        elif "RGBa" in raw_modes:
            raise DataError(
                f"The image {name} has a fourth band that is tagged as premultiplied alpha, which "
                "distorts its colours. Save it with three bands."
            )
    mode = "RGB" if channels == 3 else "L"
    image = image if image.mode == mode else image.convert(mode)
    image.info["peak"] = peak
    return image


def _find_peak(values: np.ndarray, full_scale: int) -> int:
    """Ignores a few full-scale values, with which sensors mark dead or missing pixels."""
    is_marker = values == full_scale
    peak = int(values.max(initial=0, where=~is_marker))
    return peak if peak and is_marker.mean() < 0.1 else int(values.max())


def _has_data_in_alpha(image: Image.Image, is_tiff: bool) -> bool:
    """A transparency mask is mostly clear or opaque. A band such as infrared is not.

    Other formats than TIFF rarely have such a band, so there it must have many levels and hardly
    a clear or opaque pixel, or else hide the whole image.
    """
    counts = image.getchannel("A").histogram()
    extreme_fraction = (counts[0] + counts[255]) / sum(counts)
    if is_tiff:
        is_mask = counts[255] and extreme_fraction >= 0.5
    else:
        is_mask = any(counts[1:]) and (extreme_fraction >= 0.1 or sum(map(bool, counts)) <= 16)
    return not is_mask and image.convert("RGB").getcolors(1) is None


def _composite_image(image: Image.Image) -> Image.Image:
    """The background is white, or black if the visible pixels would vanish on white."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() < _MIN_WHITE or not image.getbbox():
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)


def fit_image(image: Image.Image, shape: Shape) -> np.ndarray:
    """Returns the centre of an 8-bit image, resized to `shape`."""
    if shape[2] == 1:
        image = image.convert("L")
    if image.size != (size := (shape[1], shape[0])):
        image = ImageOps.fit(image, size)
    return np.asarray(image).reshape(shape)
