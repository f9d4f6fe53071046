"""The marks along the side of a picture or a chart."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile


def round_ticks(low: float, high: float, most: int = 5) -> dict[float, str]:
    """Round numbers from low to high, with their labels. They are 1, 2 or 5 times a power of ten apart."""
    power = math.floor(math.log10((high - low) / most))
    step = next(each * 10.0**power for each in (1, 2, 5, 10) if each * 10.0**power * most >= high - low)
    ticks = [
        count * step for count in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    ]
    digits = min(17, max(7, 2 + math.floor(math.log10(max(abs(low), abs(high)))) - power))
    return {tick: f"{tick:.{digits}g}" for tick in ticks}


def shortened(labels: Sequence[str], most: int = 20) -> list[str]:
    """Labels of about so many characters that still differ. Long ones lose the words they share, then their middles."""
    words = {label: re.findall(r"[^\W_]+[\W_]*|[\W_]+", label) for label in labels if len(label) > most}
    start, end = _shared(words.values()), _shared(each[::-1] for each in words.values())

    def short(label: str) -> str:
        first = min(start, len(words[label]) - 1)
        last = max(len(words[label]) - end, first + 1)
        label = (
            "…" * (first > 0) + "".join(words[label][first:last]).strip() + "…" * (last < len(words[label]))
        )
        return label if len(label) <= most else f"{label[: most // 2]}…{label[1 - most // 2 :]}"

    shorts = [short(label) if label in words else label for label in labels]
    return (
        shorts
        if len(set(shorts)) == len(set(labels))
        else [f"{at}: {each}" for at, each in enumerate(shorts, 1)]
    )


def _shared(lists: Iterable[list[str]]) -> int:
    """How many words several lists all begin with."""
    columns = zip(*lists, strict=False)
    return len(list(takewhile(lambda column: len(column) > len(set(column)) == 1, columns)))
