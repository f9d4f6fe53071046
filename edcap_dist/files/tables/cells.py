"""What the text of one cell or title means: a missing value, a date, a kind of name, or a number."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import listed, quoted

# Missing in any column. "None" and "-" are real categories, so only a column of numbers lacks a value there.
MISSING = frozenset(
    {"", "?", "NA", "N/A", "n/a", "NaN", "nan", "NAN", "NULL", "null", "<NA>", "NaT", "\\N"}
    | {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
)
MISSING_NUMBER = MISSING | {"-", "--", ".", "\u2013", "\u2014", "None", "none", "na", "missing", "unknown"}

_CLOCK = r"[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"[12][0-9]{3}[-/.][01]?[0-9][-/.][0-3]?[0-9]|[0-3]?[0-9][-/.][0-3]?[0-9][-/.](?:[12][0-9])?[0-9]{2}"
    rf"|[0-3]?[0-9][- ]{_MONTH}[- ,]+[0-9]{{2,4}}|{_MONTH} [0-3]?[0-9],? [0-9]{{4}}"
)
TIME = rf"^(?:(?:{_DATE})(?:[ T,]+{_CLOCK}.{{0,12}})?|{_CLOCK}(?: ?[AaPp][Mm])?)$"

# Each is matched against a whole title, as `title_words` spells it.
LABEL_TITLE = re.compile(r"(.* )?(class|label|target|outcome|klasse|classe|clase)(es|s)?( (id|name|no|\d+))?")
LIKELY_LABEL_TITLE = re.compile(
    r"y|(.* )?(species|variety|cultivar|diagnosis|category|type|quality|result|response|status|survived"
    r"|churn|digit|letter|group|grade)( id)?"
)
ID_TITLE = re.compile(
    r"(.* )?(id|uuid|guid|identifier)|id .*|unnamed 0( \d+)?|row ?(names?|id)|index level \d+"
)
LIKELY_ID_TITLE = re.compile(
    r"|x|n|idx|index|key|obs|observation|row|record|sample|serial|case|subject|patient|participant|specimen"
    r"|instance|item|entry"
    r"|((row|record|sample|serial|case|subject|patient|s|sl|sr|lfd) )?(code )?(no|nr|num|number)"
)
TIME_TITLE = re.compile(r"(.* )?(time|time ?stamp|date|datetime|epoch|ts)( .*)?|.*ed (at|on)")
NOTE_TITLE = re.compile(
    r"(.* )?(note|comment|remark|memo|description|annotation|bemerkung(en)?|kommentar|commentaire)s?"
)
SUMMARY = re.compile(r"(grand )?(total|sum|summe|mean|average|avg|median|std|minimum|maximum)s?")
UNIT = re.compile(r"[(\[].*[)\]]|[cmkµn]?[mgsl][23²³]?|%|°.?|.{1,3}/.{1,3}")

# These patterns are read both by `re` and by Arrow's RE2.
_MINUS = "\u2212"
_SIGN = f"[-+{_MINUS}]?"
_EXPONENT = f"(?:[eE]{_SIGN}[0-9]+)?"
_GAPS = " '\u00a0\u2009\u2019\u202f"

PLAIN_NUMBER = r"^[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?$"
_WHOLE_OR_GROUPED = f"^{_SIGN}[0-9]+$|[0-9][.,][0-9]{{3}}[.,]"
# A number with a currency, a unit or a bound: meant as a quantity, though it cannot be read as one.
DECORATED = f"^[-+{_MINUS}<>=~($€£¥≤≥ ]*[0-9][0-9.,{_GAPS}]*[^0-9]{{0,8}}$"
_TRIED_FIRST = 1000


@lru_cache(256)
def title_words(title: str) -> str:
    """A title as lower-case words: "PatientID" and "patient_id" both give "patient id"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title[:200])
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def is_titled(title: str, *patterns: re.Pattern[str]) -> bool:
    words = title_words(title)
    return any(pattern.fullmatch(words) for pattern in patterns)


def tidy(text: str) -> str:
    """The text without the differences that nobody can see."""
    return " ".join(re.sub("[\x00\u200b\ufeff]", "", unicodedata.normalize("NFC", text)).split())


def folded(text: str) -> str:
    """The tidied text without letter case, letter width and a final period."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold().removesuffix(".")


def find_by_name(wanted: str | int, names: Sequence[str], noun: str) -> int:
    """The index of a name, of the one name that differs in case or padding, or of a position from 1."""
    # In an ASCII locale, an accented argument arrives as escaped bytes.
    text = re.sub("[\udc80-\udcff]+", lambda run: os.fsencode(run[0]).decode(errors="replace"), str(wanted))
    if isinstance(wanted, str):
        if text in names:
            return names.index(text)
        similar = [index for index, name in enumerate(names) if folded(name) == folded(text)]
        if len(similar) == 1:
            return similar[0]
        if similar:
            raise InputError(f"{text!r} could mean the {noun}s {listed(quoted(names[i]) for i in similar)}")
    if text.strip().isdecimal() and 1 <= float(text) <= len(names):
        return int(text) - 1
    raise InputError(
        f"there is no {noun} {quoted(text)}. Give a position from 1 to {len(names)}, "
        f"or one of the names {listed(map(quoted, names), most=30)}"
    )


def _written_with(decimal: str, thousands: str) -> str:
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_GAPS}][0-9]{{3}})+)"
    return f"^{_SIGN}(?:{whole}(?:[{decimal}][0-9]+)?|[{decimal}][0-9]+){_EXPONENT}$"


_WITH_POINT = f"{PLAIN_NUMBER}|{_written_with('.', ',')}"

_WITH_COMMA = _written_with(",", ".")

_WITH_POINT_RE, _WITH_COMMA_RE = re.compile(_WITH_POINT), re.compile(_WITH_COMMA)


@dataclass(frozen=True)
class ParsedNumbers:
    """A column's cells read as numbers, and the first row, if any, whose decimal mark is in doubt."""

    # int64 where all are whole, else float64. Zero where not `valid`.
    values: np.ndarray
    valid: np.ndarray
    ambiguous_row: int | None


def is_number(cell: str) -> bool:
    return bool(_WITH_POINT_RE.match(cell) or _WITH_COMMA_RE.match(cell))


def are_whole(values: np.ndarray) -> bool:
    if values.dtype.kind != "f":
        return values.dtype.kind in "iu"
    # The first few settle it for a column of measurements.
    return all((part == np.rint(part)).all() for part in (values[:8], values))


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def among(cells: pa.Array, words: frozenset[str]) -> np.ndarray:
    return pc.is_in(cells, pa.array(words, cells.type)).to_numpy(zero_copy_only=False)


def cell_text(value: object) -> str:
    """A typed cell as text that reads back as the same value whatever the table's decimal mark."""
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    text = str(value)
    return text + "0" if text[-4:-3] == "." else text


def decimal_marks(cells: Iterable[str]) -> str:
    """The marks, of point and comma, that some cell can only be read with."""
    readings = {(bool(_WITH_POINT_RE.match(cell)), bool(_WITH_COMMA_RE.match(cell))) for cell in cells}
    return "." * ((True, False) in readings) + "," * ((False, True) in readings)


def parse_numbers(cells: pa.Array, table_marks: str) -> ParsedNumbers:
    """The cells as numbers. One such as 1,400 is read by the column's decimal mark, failing that the table's."""
    if "," not in table_marks:
        # Arrow reads plain numbers, infinity and NaN. It is slow to fail, so it tries a few cells first.
        with suppress(pa.ArrowInvalid):
            if len(cells) > _TRIED_FIRST:
                cells.slice(0, _TRIED_FIRST).cast(pa.float64())
            return ParsedNumbers(*_values(cells), None)
    encoded = cells.dictionary_encode()
    spellings, codes = encoded.dictionary, encoded.indices.to_numpy()
    valid, ambiguous = matches(spellings, PLAIN_NUMBER), None
    if "," in table_marks or matches(spellings.filter(~valid), f"{_WITH_POINT}|{_WITH_COMMA}").any():
        spellings, valid, ambiguous = _in_plain_form(spellings, table_marks)
    values, finite = _values(pc.if_else(valid, spellings, "0"))
    ambiguous_row = None if ambiguous is None else int((codes == ambiguous).argmax())
    return ParsedNumbers(values[codes], (valid & finite)[codes], ambiguous_row)


def _values(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Numbers in plain form, and which are finite."""
    values = cells.cast(pa.float64()).to_numpy()
    if not (finite := np.isfinite(values)).all():
        values = np.where(finite, values, 0)
    if are_whole(values):
        largest = np.abs(values).max(initial=0)
        if largest < 2**53:
            values = values.astype(np.int64)
        elif largest < 2**63 and matches(cells, "^-?[0-9]+$").all():
            values = cells.cast(pa.int64()).to_numpy()
    return values, finite


def _in_plain_form(cells: pa.Array, table_marks: str) -> tuple[pa.Array, np.ndarray, int | None]:
    with_point, with_comma = matches(cells, _WITH_POINT), matches(cells, _WITH_COMMA)
    own_marks = "." * bool((with_point & ~with_comma).any()) + "," * bool((with_comma & ~with_point).any())
    marks = own_marks or table_marks
    # With no sign of a decimal comma, 1.400 is what any program takes it for; 1,400 is still in doubt.
    doubtful_marks = {"": ",", ".,": ".,", ".": ",", ",": "."}[marks]
    doubtful = with_point & with_comma & matches(cells, f"[{doubtful_marks}]")
    # A whole 1,400 among nothing but short fractions may be a slip for 1.400.
    if len(marks) == 1 and doubtful.any() and (not own_marks or matches(cells, _WHOLE_OR_GROUPED).any()):
        doubtful[:] = False
    comma_is_decimal = with_comma if marks == "," else with_comma & ~with_point
    if matches(cells, f"[{_GAPS}{_MINUS}]").any():
        cells = pc.replace_substring(pc.replace_substring_regex(cells, f"[{_GAPS}]", ""), _MINUS, "-")
    plain = pc.if_else(
        comma_is_decimal,
        pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", "."),
        pc.replace_substring(cells, ",", ""),
    )
    return plain, with_point | with_comma, int(doubtful.argmax()) if doubtful.any() else None
