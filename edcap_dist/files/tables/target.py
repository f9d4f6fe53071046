"""Choose the label column."""

from collections.abc import Sequence

from edcap_dist.core.errors import InputError
from edcap_dist.files.tables.classes import Classes
from edcap_dist.files.tables.columns import FEW_LEVELS
from edcap_dist.files.tables.numbers import are_whole
from edcap_dist.files.tables.roles import why_not_a_feature, why_unscannable
from edcap_dist.files.tables.table import Column, Sheet
from edcap_dist.files.tables.words import LABEL_TITLE, LIKELY_LABEL_TITLE, NOTE_TITLE, is_titled

_ASK = "Name the label column with --target (target=)"


def choose_target(candidates: Sequence[Column], sheet: Sheet, classes: Classes | None) -> Column:
    """The last column that is not an ID, a timestamp or a note, unless there is reason to doubt it."""
    columns = [column for column in candidates if _may_be_target(column, sheet.named, classes)]
    if not columns:
        raise InputError(f"no column is left that could hold the labels. {_ASK}")
    *others, last = columns
    if classes is None:
        others = [column for column in others if _holds_labels(column)]
        fits = _holds_labels(last) or (_title_rank(last) == 2 and last.kind == "text")
        fault = why_unscannable(last) or f"it has {last.summary}"
        fault = f"does not look like labels: {fault}"
    else:
        others = [column for column in others if classes.cover(column)]
        fits = classes.cover(last)
        fault = "" if fits else classes.mismatch(last, sheet.row_name)
    if any(column.title.lower() == "x" for column in sheet.columns):
        others = [column for column in others if column.title.lower() != "y"]  # A coordinate.
    others.sort(key=lambda column: (-_title_rank(column), column.kind != "text"))
    if not fits:
        hint = f" The labels may be in {_alternatives(others[:3])}." if others else ""
        raise InputError(f"the last column, {_label(last)}, {fault}.{hint} {_ASK}")
    rivals = [column for column in others if _is_rival(column, last, sheet.named, classes)]
    if rivals:
        raise InputError(
            f"the labels could be in the last column, {_label(last)} ({last.summary}), "
            f"or in {_alternatives(rivals[:3])}. {_ASK}"
        )
    return last


def _may_be_target(column: Column, named: bool, classes: Classes | None) -> bool:
    if _title_rank(column) or why_not_a_feature(column, named) is None:
        return True
    if classes is not None and classes.cover(column):
        return True
    # Labels that were never filled in must not make way for a feature.
    unfilled = column.kind == "empty" or (
        column.kind == "text" and column.unusable.any() and _holds_labels(column)
    )
    return bool(unfilled and column.title) and not is_titled(column.title, NOTE_TITLE)


def _title_rank(column: Column) -> int:
    return 2 if is_titled(column.title, LABEL_TITLE) else int(is_titled(column.title, LIKELY_LABEL_TITLE))


def _holds_labels(column: Column) -> bool:
    if why_unscannable(column):
        return False
    if column.kind == "number" and not _title_rank(column) and not are_whole(column.present):
        return False
    levels, rows = column.levels, len(column.present)
    if column.kind != "number":
        return len(levels) <= max(rows / 2, 10)
    if not are_whole(levels):
        return len(levels) <= min(rows / 5, 10)
    # Classes are numbered closely, from about 0 or 1; a count or a measurement spreads out.
    numbered = rows > 0 and levels.min() >= -1 and levels.max() <= 1.1 * len(levels) + 4
    if numbered or _title_rank(column):
        return len(levels) <= max(rows / 2, 10)
    return len(levels) <= min(max(rows / 5, 2), 20)


def refuse_measurements(column: Column) -> None:
    """Even where the user names the column: fractions that hardly repeat are a regression's target."""
    if column.kind == "number" and not are_whole(column.present):
        levels = len(column.levels)
        if levels > min(FEW_LEVELS, max(len(column.present) / 2, 5)):
            raise InputError(f"{column.mention} holds measurements, not classes: it has {column.summary}")


def _is_rival(column: Column, last: Column, named: bool, classes: Classes | None) -> bool:
    levels, last_levels = len(column.levels), len(last.levels)
    if levels < 2:
        return False
    if _title_rank(column) != _title_rank(last) or _title_rank(last):
        return _title_rank(column) > _title_rank(last)
    if last_levels == 1:
        return True
    if classes is not None:
        return levels > last_levels
    if last.kind != "number" or last_levels == 2:
        return False
    return column.kind == "text" or (not named and column.position == 1 and levels < last_levels)


def _label(column: Column) -> str:
    return column.mention.removeprefix("column ") if column.title else f"number {column.position}"


def _alternatives(columns: Sequence[Column]) -> str:
    return " or ".join(f"{column.mention} ({column.summary})" for column in columns)
