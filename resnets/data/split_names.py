"""Recognises a split in the name of a directory, a file or an array."""

import re

_SPLIT_WORDS = {
    "train": "train(ing)?",
    "validation": "val(id(ation|ate)?)?|dev|eval(uation)?",
    "test": "test(ing)?|t10k|h[eo]ldout",
}
_GENERIC_WORDS = "(data)?(sets?)?|images?|imgs?|photos?|pics?|files?|folder|dir|split|samples?"


def split_words(name: str) -> list[str]:
    """Returns the lower-case words of a name such as "TrainImages" or "train_images"."""
    name = re.sub(r"(?i)(h[eo]ld)[ _-]?out", lambda match: match[1] + "out", name)
    return [word.lower() for word in re.findall(r"t10k|[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+", name)]


def parse_split(name: str) -> tuple[str | None, list[str]]:
    """Returns "train", "validation", "test" or None, and the name's other non-generic words."""
    splits, other_words = set(), []
    for word in split_words(name):
        matches = {
            split
            for split, pattern in _SPLIT_WORDS.items()
            if re.fullmatch(f"({pattern})({_GENERIC_WORDS})", word)
        }
        splits |= matches
        if not matches and not re.fullmatch(_GENERIC_WORDS, word):
            other_words.append(word)
    return splits.pop() if len(splits) == 1 else None, other_words
