"""What the words in headers and cells suggest, and when two spellings are one word."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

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


@lru_cache(256)
def title_words(title: str) -> str:
    """ "PatientID" and "patient_id" both give "patient id"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title[:200])
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def is_titled(title: str, *patterns: re.Pattern[str]) -> bool:
    words = title_words(title)
    return any(pattern.fullmatch(words) for pattern in patterns)


def tidy(text: str) -> str:
    """Without the differences that nobody can see."""
    return " ".join(re.sub("[\x00\u200b\ufeff]", "", unicodedata.normalize("NFC", text)).split())


def folded(text: str) -> str:
    """Also without letter case, letter width and a final period."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold().removesuffix(".")


def find_by_name(wanted: str | int, names: Sequence[str], noun: str) -> int:
    """The index of a name, of the one name that differs in case or padding, or of a position from 1."""
    text = str(wanted)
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
