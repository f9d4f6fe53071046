"""The sparse format of LIBSVM and SVMlight, through scikit-learn."""

import io
import re
from dataclasses import replace
from itertools import islice

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import quoted
from edcap_dist.files import limits
from edcap_dist.files.tables.columns import from_numbers
from edcap_dist.files.tables.table import ParsedTable

_LINE = re.compile(rb"(?:[-+\w.]++(?:,\d+)*+(?=\s|$))?+((?:\s*+(?:qid|-?\d+):[-+\w.]++)*+)")
_SAMPLE_LINES = 200


def is_libsvm(data: bytes) -> bool:
    """Whether most of the first lines are a label and then pairs such as 4:0.5."""
    records = islice(filter(None, map(_record, io.BytesIO(data))), _SAMPLE_LINES)
    matches = [_LINE.fullmatch(record) for record in records]
    fitting = list(filter(None, matches))
    return 2 * len(fitting) >= len(matches) and any(match[1][:1].isspace() for match in fitting)


def _record(line: bytes) -> bytes:
    return line.partition(b"#")[0].strip()


def read_libsvm(data: bytes, features: int | None) -> ParsedTable:
    """`features` is a model's number of them. The file cannot tell, since it leaves out columns of zeros."""
    from sklearn.datasets import load_svmlight_file

    try:
        X, y = load_svmlight_file(io.BytesIO(data), zero_based=True)
    except (ValueError, OverflowError):
        raise _first_fault(data) from None
    first = int(not X.nnz or X.indices.min() > 0)
    width = max(X.shape[1] - first, features or 1)
    limits.check_shape(len(y), width + 1)
    X.resize(len(y), first + width)
    values = X[:, first:].toarray(order="F").T
    columns = [from_numbers(column, f"x{n}", "", n) for n, column in enumerate(values, 1)]
    label = replace(from_numbers(y, "label", "label", width + 1), called="the first field")
    note = f"Index {first} is read as the first feature, and a value that a line leaves out as 0."
    return ParsedTable([*columns, label], False, lambda row: f"row {row + 1}", [note], label)


def _first_fault(data: bytes) -> InputError:
    """The library does not say where it failed, so the lines are halved until one is left."""
    from sklearn.datasets import load_svmlight_file

    ends = np.flatnonzero(np.frombuffer(b"\n" + data + b"\n", np.uint8) == ord("\n"))
    low, high = 0, len(ends) - 1
    while high - low > 1:
        middle = (low + high) // 2
        try:
            load_svmlight_file(io.BytesIO(data[ends[low] : ends[middle]]), zero_based=True)
            low = middle
        except (ValueError, OverflowError):
            high = middle
    return InputError(
        f"line {high} is not valid LIBSVM ({quoted(data[ends[low] : ends[high]].decode().strip())}): it needs one "
        f"number as its label, and then pairs such as 4:0.5 whose indices rise, up to {limits.MOST_COLUMNS:,}"
    )
