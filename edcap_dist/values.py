"""Users' labels, levels and names as ordinary Python values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_MOST_SHOWN = 12


def plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def in_order(values: Any) -> list[Any]:
    """The distinct values, sorted, with numbers before text."""
    distinct = set(np.asarray(values).tolist())
    return sorted(map(plain, distinct), key=lambda value: (isinstance(value, str), value))


def abridged(words: Sequence[str]) -> str:
    return ", ".join(words[:_MOST_SHOWN]) + (", ..." if len(words) > _MOST_SHOWN else "")
