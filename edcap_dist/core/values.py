"""Users' labels, levels and names as plain Python values, as strict JSON, and as messages show them."""

import json
import math
from collections.abc import Container, Iterable, Sequence
from decimal import Decimal
from itertools import count
from typing import Any

import numpy as np

LARGEST_EXACT_FLOAT = 2**53


def plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def in_order(values: Any) -> list[Any]:
    """The distinct values, sorted, with numbers before text."""
    distinct = set(np.asarray(values).tolist())
    return sorted(map(plain, distinct), key=lambda value: (isinstance(value, str), value))


def unused_label(taken: Sequence[Any]) -> Any:
    """A label for "no class": -1 among numbers and "rejected" among text, or the like if that is taken."""
    if isinstance(taken[0], str):
        return unused_text("rejected", taken)
    return next(label for label in count(-1, -1) if label not in taken)


def unused_text(word: str, taken: Container[Any]) -> str:
    return next(text for text in (word + "_" * n for n in count()) if text not in taken)


def quoted(value: object) -> str:
    text = repr(plain(value))
    return text if len(text) <= 60 else f"{text[:56]}...{text[-1]}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(items: Iterable[str], total: int | None = None, most: int = 6) -> str:
    """The first few items, as "a, b and 7 more". `total` counts them where only the first are given."""
    shown = list(items)
    total = len(shown) if total is None else total
    if total > most:
        shown = [*shown[: most - 1], f"{total - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def strict(row: dict[str, Any]) -> dict[str, Any]:
    """Figures. What is undefined becomes None, and a huge count a decimal string."""

    def plain(value: Any) -> Any:
        if isinstance(value, float) and not math.isfinite(value):
            return None
        # str() refuses an int of over 4,300 digits.
        return str(Decimal(value)) if isinstance(value, int) and value > LARGEST_EXACT_FLOAT else value

    return {name: plain(value) for name, value in row.items()}


def json_lines(records: Iterable[dict[str, Any]]) -> str:
    return "\n".join(json.dumps(record, allow_nan=False) for record in records)


def json_value(value: Any) -> Any:
    """A user's label or level. One that JSON has no type for becomes text."""
    finite = not isinstance(value, float) or math.isfinite(value)
    return value if finite and isinstance(value, str | int | float | None) else str(value)
