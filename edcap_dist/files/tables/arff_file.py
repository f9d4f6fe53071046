"""Weka's ARFF files, dense or sparse, through liac-arff."""

import io
import re
from array import array
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import arff
import numpy as np
import pyarrow as pa

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import quoted
from edcap_dist.files import limits
from edcap_dist.files.tables.cells import among, tidy
from edcap_dist.files.tables.columns import as_text, from_cells, from_numbers, unique_names
from edcap_dist.files.tables.table import Column, ParsedTable

_DECLARATION = re.compile(rb"(?im)^[ \t]*+@attribute[ \t].{1,999}?(numeric|real|integer|string|date|\{)")
_ATTRIBUTE = re.compile(
    r"""(?i)@attribute\s+('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|[^\s{]++)\s*+(?:\{(.*)\}|([a-z]+))"""
)
# The library would cut the fractions off an "integer", which Weka keeps, and it has no dates.
_TYPES = {"numeric": "REAL", "real": "REAL", "integer": "REAL", "string": "STRING", "date": "STRING"}
_FAULTS = {
    arff.BadDataFormat: "it does not have one value for each attribute",
    arff.BadNominalValue: "it has a value that its attribute does not declare",
    arff.BadNumericalValue: "it has text where a number is declared",
    arff.BadAttributeName: "an earlier attribute has the same name",
    arff.BadAttributeType: "an attribute has a name and is numeric, a string, a date or a {list} of values",
}
_LAYOUT = (
    "@relation, @attribute and @data come in that order, with commas between values and quotes around spaces"
)
_BATCH_CELLS = 100_000
_EMPTY = frozenset({""})


def is_arff(data: bytes) -> bool:
    return bool(_DECLARATION.search(data, 0, 2**20))


class _Decoder(arff.ArffDecoder):
    """Splits the declarations itself: the library's patterns fail on tabs, and take for ever on a faulty list."""

    def _decode_relation(self, line: str) -> str:
        return line

    def _decode_attribute(self, line: str) -> tuple[str, Any]:
        limits.check_shape(1, len(self._conversors) + 1)
        if not (match := _ATTRIBUTE.match(line)) or (match[3] and match[3].lower() not in _TYPES):
            raise arff.BadAttributeType
        name, levels, kind = match.groups()
        return arff._unquote(name) or "", _TYPES[kind.lower()] if kind else list(
            arff._parse_values(levels.strip())
        )


def read_arff(data: bytes) -> ParsedTable:
    line, read = 0, array("q")

    def lines() -> Iterator[str]:
        nonlocal line
        for line, text in enumerate(io.BytesIO(data), 1):
            limits.check_line(line, len(text))
            yield "" if text.lstrip().startswith(b"%") else text.decode().strip()

    def rows(decoded: Iterator[list]) -> Iterator[list]:
        for row in decoded:
            read.append(line)
            yield row

    try:
        file = _Decoder().decode(lines(), return_type=arff.DENSE_GEN)
        kinds = [kind for _, kind in file["attributes"]]
        # A few bytes of a sparse row stand for any number of cells.
        limits.check_shape(data.count(b"\n") - line, len(kinds))
        values = _by_column(rows(file["data"]), kinds)
    except InputError:
        raise
    except Exception as error:  # The library lets those of csv, and of its own slips, through.
        written = quoted(next(islice(io.BytesIO(data), line - 1, None)).decode().strip())
        raise InputError(
            f"line {line} is not valid ARFF ({written}): {_FAULTS.get(type(error), _LAYOUT)}"
        ) from None
    if not read:
        raise InputError("the table has no rows of data")
    titles = [tidy(title) for title, _ in file["attributes"]]
    declared = zip(values, kinds, unique_names(titles), titles, strict=True)
    columns = [_column(*each, position) for position, each in enumerate(declared, 1)]
    return ParsedTable(columns, True, lambda row: f"line {read[row]}", [])


def _by_column(rows: Iterator[list], kinds: list[Any]) -> list[pa.ChunkedArray]:
    types = [pa.float64() if kind == "REAL" else pa.string() for kind in kinds]
    parts: list[list[pa.Array]] = [[] for _ in kinds]
    size = 0
    while batch := list(islice(rows, max(100, _BATCH_CELLS // len(kinds)))):
        for part, kind, values in zip(parts, types, zip(*batch, strict=True), strict=True):
            part.append(pa.array(values, kind))
            size += part[-1].nbytes * (kind == pa.string())
            limits.check_bytes(size, limits.TEXT_BYTES)
    return list(map(pa.chunked_array, parts, types))


def _column(values: pa.ChunkedArray, kind: Any, name: str, title: str, position: int) -> Column:
    if kind == "REAL":
        return from_numbers(np.asarray(values), name, title, position)
    cells = values.combine_chunks().fill_null("")
    column = from_cells(cells, name, title, position, decimal_marks=".")
    if kind == "STRING":
        return column
    # Levels such as 0 and 1 are numbers, as they are in the same table's CSV file. A declared "NA" is a level.
    if column.kind in ("number", "boolean", "empty") and (column.unusable == among(cells, _EMPTY)).all():
        return replace(column, ambiguous_row=None)
    return as_text(column, _EMPTY)
