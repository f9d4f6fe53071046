"""Values as every JSON reader takes them: no NaN or infinity, and no integer that a float would change."""

import json
import math
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

LARGEST_EXACT_FLOAT = 2**53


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
