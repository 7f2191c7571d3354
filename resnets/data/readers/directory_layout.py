"""Finds the splits and classes of a directory of images, from file names alone."""

import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from resnets.data.image_io import iterate_images, list_images, list_subdirectories
from resnets.data.readers import annotations
from resnets.data.split_names import parse_split
from resnets.errors import DataError

_STANDARD_NAMES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_COMMON_CLASS_NAMES = ("train", "valid")  # Of a vehicle, and of the opposite of "invalid".
_KAGGLE_IMAGENET_ROOTS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")

type Listing = dict[str, list[str]]  # Maps a class name to its image paths.


@dataclass
class Layout:
    """`ambiguities` are errors unless data.classes confirms this reading of the directory."""

    splits: dict[str, Listing] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    ambiguities: list[str] = field(default_factory=list)

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(sorted(set().union(*self.splits.values())))


def read_layout(root: Path, needs_training: bool = True) -> Layout:
    """A directory without splits is returned as the one split "unsplit"."""
    if not root.is_dir():
        raise DataError(f"data.dir is not a directory: {root}. Pass --config.data.dir=PATH.")
    root, layout = _skip_wrappers(find_image_root(root)), Layout()
    if directories := _find_split_directories(root, needs_training):
        _read_splits(root, directories, layout)
    elif listing := _list_split(root, (), layout):
        layout.splits["unsplit"] = listing
        layout.ambiguities += _find_splits_among_classes(root)
    if len(layout.class_names) < (2 if needs_training else 1):
        raise DataError(
            f"{directories.get('train', root)} needs two or more class directories with images, as "
            f"in cats/1.jpg and dogs/1.jpg. It has {len(layout.class_names)}."
        )
    return layout


def find_image_root(path: Path) -> Path:
    """Skips the half a million annotation files beside the images of Kaggle's ImageNet."""
    return next((path / name for name in _KAGGLE_IMAGENET_ROOTS if (path / name).is_dir()), path)


def _list_image_directories(directory: Path) -> list[Path]:
    return [child for child in list_subdirectories(directory) if any(iterate_images(child))]


def _skip_wrappers(directory: Path) -> Path:
    """Descends through lone subdirectories, as archives unpack to `pets/pets/` or `val/images/`."""
    while len(children := _list_image_directories(directory)) == 1:
        is_split = parse_split(children[0].name)[0] and children[0].name != directory.name
        if is_split or not _list_image_directories(children[0]):
            break
        directory = children[0]
    return directory


def _find_split_directories(root: Path, needs_training: bool) -> dict[str, Path]:
    children = list_subdirectories(root)
    standard = {
        split: child
        for split, names in _STANDARD_NAMES.items()
        for child in children
        if child.name.lower() in names
    }
    # A "train" directory that has no subdirectories is a class.
    if "train" in standard and list_subdirectories(standard["train"]):
        return standard
    parsed = {child: parse_split(child.name) for child in _list_image_directories(root)}
    # "seg_train" and "seg_test" are splits, but "bullet train" and "test tube" are classes.
    prefixes = [words for split, words in parsed.values() if split]
    directories: dict[str, Path] = {}
    for child, (split, words) in parsed.items():
        if split and (not words or prefixes.count(words) > 1):
            if split in directories and list_subdirectories(child):
                raise DataError(
                    f"{directories[split]} and {child} both look like the {split} split. Merge "
                    "them, or move one elsewhere."
                )
            directories[split] = child
    if "train" in directories:
        has_splits = bool(_list_image_directories(directories["train"]))
    else:
        has_splits = not needs_training and (
            len(directories) == len(parsed) or any(root.glob("val/n[0-9]*/"))
        )
    return {s: directories[s] for s in _STANDARD_NAMES if s in directories} if has_splits else {}


def _read_splits(root: Path, directories: dict[str, Path], layout: Layout) -> None:
    for split, directory in directories.items():
        classes = layout.splits.get("train", {})
        listing = _list_split(_skip_class_wrappers(directory, classes), tuple(classes), layout)
        if not listing:
            if split == "train":
                return
            layout.warnings.append(f"{directory} has no class directories, so it is not used.")
        elif classes and (unknown := listing.keys() - classes.keys()):
            raise DataError(f"{directory / min(unknown)} is a class that has no training images.")
        else:
            layout.splits[split] = listing
    unused = sorted(set(_list_image_directories(root)) - set(directories.values()))
    for child in unused:
        message = f"{child} is not named train, val or test"
        layout.warnings.append(f"{message}, so it is not used.")
        names = {grandchild.name for grandchild in list_subdirectories(child)}
        if len(layout.splits) == 1 and names.intersection(layout.class_names):
            layout.ambiguities.append(f"{message}, but looks like a split. Rename it.")
    if len(layout.splits) == 1 and len(unused) >= 2 and "train" in directories:
        layout.ambiguities.append(
            f"{directories['train']} may be a class like {unused[0].name} and {unused[1].name}, "
            "but its subdirectories make it a split. If it is a class, rename it."
        )


def _skip_class_wrappers(directory: Path, classes: Listing) -> Path:
    has_class = any(child.name in classes for child in list_subdirectories(directory))
    return directory if has_class else _skip_wrappers(directory)


def _list_split(directory: Path, known_classes: tuple[str, ...], layout: Layout) -> Listing:
    listing: Listing = {}
    empty_directories = []
    for child in list_subdirectories(directory):
        if paths := list_images(child):
            # macOS stores an accent separately from its letter.
            listing.setdefault(unicodedata.normalize("NFC", child.name), []).extend(paths)
        elif child.name not in ("runs", "__pycache__"):
            empty_directories.append(child)
    unlabelled_names = {"images", "unknown", "val", "test"} - set(known_classes)
    if len(listing) <= 1 and listing.keys() <= unlabelled_names:
        listing = annotations.label_images(directory, known_classes)
    else:
        layout.warnings += [f"{d} has no images, so it is not a class." for d in empty_directories]
        if os.path.dirname(path := next(iterate_images(directory), "")) == str(directory):
            layout.warnings.append(
                f"Images outside a class directory are not used, such as {path}."
            )
    return dict(sorted(listing.items()))


def _find_splits_among_classes(root: Path) -> list[str]:
    """Returns the reasons to doubt that every subdirectory of `root` is a class."""
    subdirectories = {
        child.name: {grandchild.name for grandchild in _list_image_directories(child)}
        for child in _list_image_directories(root)
    }
    advice = "Arrange the images as train/CLASS/, val/CLASS/ and test/CLASS/."
    parsed = {name: parse_split(name) for name in subdirectories}
    prefixes = [words for split, words in parsed.values() if split]
    split_like = [
        name
        for name, (split, words) in parsed.items()
        if split
        and (prefixes.count(words) > 1 or not words and name.lower() not in _COMMON_CLASS_NAMES)
    ]
    # Splits and numbered folds have the same subdirectories, whatever they are called.
    contents = list(subdirectories.values())
    are_numbered = len({name.rstrip("0123456789") for name in subdirectories} - {""}) == 1
    if (len(contents) in (2, 3) or are_numbered) and len(set.intersection(*contents)) >= 2:
        split_like = split_like or list(subdirectories)
    for name, children in subdirectories.items():
        if len({parse_split(child)[0] for child in children} - {None}) >= 2:
            return [f"{root / name} has splits inside a class directory. {advice}"]
        if len(children & subdirectories.keys()) >= 2:  # It repeats the classes beside it.
            split_like = split_like or [name]
    if not split_like:
        return []
    verb = "look like splits, not classes" if split_like[1:] else "looks like a split, not a class"
    return [f"{' and '.join(split_like)} in {root} {verb}. {advice}"]
