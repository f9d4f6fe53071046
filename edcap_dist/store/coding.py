"""The codes of stored labels, which all the models of a store share, and their names by the CF conventions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from edcap_dist.core.values import unused_text
from edcap_dist.engines.base import label_type

# What each code stands for. None is "rejected".
Coding = list[Any]
_SIGNS = {"<": " lt ", ">": " gt ", "=": " eq "}


def coding_of(attributes: Mapping[str, Any]) -> Coding:
    """Of one model's scan. It has a coding of its own only where that differs from its classes."""
    return attributes.get("coding") or [*attributes["classes"], None]


def shared_coding(earlier: Iterable[Coding], classes: Iterable[Sequence[Any]]) -> Coding:
    """One for all these classes, in which the codes of a store's earlier models keep their meaning."""
    labels = [label for each in classes for label in each]
    return list(dict.fromkeys([*max(earlier, key=len, default=()), *labels, None]))


def codes_of(attributes: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The code of each of a model's labels; None if they are their own codes."""
    if "coding" not in attributes:
        return None
    code_of = {label: code for code, label in enumerate(attributes["coding"])}
    return tuple(code_of[label] for label in (*attributes["classes"], None))


def label_attributes(coding: Coding) -> dict[str, Any]:
    """Those of the array of labels."""
    words: dict[str, None] = {}
    for word in [*map(_word, coding), "not_scanned"]:
        words[unused_text(word, words)] = None
    return {
        "classes": coding[:-1] if coding[-1] is None else coding,
        "rejected": coding.index(None),
        "flag_values": [*range(len(coding)), int(np.iinfo(label_type(len(coding) - 1)).max)],
        "flag_meanings": " ".join(words),
    }


def _word(label: Any) -> str:
    """CF allows letters, digits and five signs."""
    if isinstance(label, list):
        return "_to_".join(map(_word, label))
    text = "rejected" if label is None else str(label).translate(str.maketrans(_SIGNS))
    return "_".join(re.findall(r"[\w.+@-]+", text)) or "unnamed"
