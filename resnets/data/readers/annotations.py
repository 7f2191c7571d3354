"""Labels the flat validation directories of Tiny ImageNet and ImageNet."""

import re
from collections.abc import Collection
from pathlib import Path

from resnets.data.image_io import list_images
from resnets.data.readers import imagenet_archives
from resnets.data.text_files import read_text
from resnets.errors import DataError

_OFFICIAL_NAME = re.compile(r"ilsvrc2012_val_(\d{8})")


def label_images(directory: Path, class_names: Collection[str]) -> dict[str, list[str]]:
    """Returns the image paths of each class, or an empty dict if no labels are known."""
    paths = list_images(directory)
    stems = [Path(path).stem.lower() for path in paths]
    # Kaggle's file is beside ILSVRC/Data/CLS-LOC/val, and does not label its test directory.
    files = [directory / "val_annotations.txt"]
    if directory.name == "images":
        files.append(directory.parent / "val_annotations.txt")
    if directory.name == "val":
        files += [parent / "LOC_val_solution.csv" for parent in directory.parents[:4]]
    if file := next(filter(Path.is_file, files), None):
        labels = _read_labels(file, set(stems), set(class_names))
    elif any(matches := [_OFFICIAL_NAME.fullmatch(stem) for stem in stems]):
        synsets = dict(enumerate(imagenet_archives.read_synsets("validation_labels.txt"), start=1))
        labels = {m[0]: synsets[int(m[1])] for m in matches if m and int(m[1]) in synsets}
    else:
        return {}
    listing: dict[str, list[str]] = {}
    for path, stem in zip(paths, stems, strict=True):
        if stem not in labels:
            raise DataError(f"{file or 'ImageNet'} has no label for {path}.")
        listing.setdefault(labels[stem], []).append(path)
    return listing


def _read_labels(file: Path, stems: set[str], class_names: set[str]) -> dict[str, str]:
    """Finds a row's image and class by value, so no delimiter, quoting or column order matters."""
    labels: dict[str, str] = {}
    for line_number, line in enumerate(read_text(file).splitlines(), start=1):
        fields = re.split(r"""[\s,;|"']+""", line)
        stem = next((s for f in fields if (s := f.lower().partition(".")[0]) in stems), None)
        if stem is None:  # A header, a blank row, or an image that is not in this copy.
            continue
        label = next((f for f in fields if f in class_names or re.fullmatch(r"n\d{8}", f)), None)
        if label is None:
            raise DataError(f"{file}, line {line_number}: {stem} has no class such as n01443537.")
        if labels.setdefault(stem, label) != label:
            raise DataError(
                f"{file}, line {line_number}: {stem} is labelled both {labels[stem]} and {label}."
            )
    return labels
