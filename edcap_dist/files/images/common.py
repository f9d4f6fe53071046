"""What the image formats share: a listing of files, and splits told by name."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from edcap_dist.core.errors import InputError

# Relative paths, each with a function that gives the file's bytes.
Files = dict[str, Callable[[], bytes]]
Labelled = tuple[np.ndarray, np.ndarray]
_SPLIT_WORDS = {
    "train": "train|training|data_batch",
    "test": "test|testing|t10k",
    "val": "val|valid|validation",
}


def split_of(name: str) -> str | None:
    found = (
        split for split, words in _SPLIT_WORDS.items() if re.search(f"(?i)(?<![a-z])({words})(?![a-z])", name)
    )
    return next(found, None)


def without_split(name: str) -> str:
    return re.sub("train|test|t10k|.gz$", "", name.lower())


def of_split(
    names: list[str], split: str | None, part: Callable[[str], str] = lambda name: Path(name).name
) -> list[str]:
    """The names in the split, as told by `part` of each. What is not split at all is for training."""
    splits = {name: split_of(part(name)) or "train" for name in names}
    present = sorted(set(splits.values()))
    wanted = split or (present[0] if len(present) == 1 else "train")
    if wanted == "test" and present == ["val"]:
        return names  # The user has named the validation folder itself.
    if wanted not in present:
        raise InputError(f"there is no {wanted!r} split, only {' and '.join(map(repr, present))}")
    return [name for name in names if splits[name] == wanted]
