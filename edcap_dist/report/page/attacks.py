"""The page's attacks: the models in order, beside their errors before the attack, under a conclusion."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import counted
from edcap_dist.report import formatting, outputs
from edcap_dist.report.formatting import percent

_EUCLIDEAN = "a row moves by at most {epsilon}, counting each feature's range as 1"
# What a method does, and for one with a budget what an epsilon allows it.
_METHODS = {
    "linf-pgd": ("follows the model's gradients", "no feature moves by more than {percent} of its range"),
    "l2-pgd": ("follows the model's gradients", _EUCLIDEAN),
    "boundary": ("walks along the model's boundary", _EUCLIDEAN),
    "one-feature": ("tries each feature in turn", "one feature moves by up to {percent} of its range"),
    "noise": ("tries random points, to which any answer is wrong", ""),
    "shuffled": ("takes each feature from another row, so any answer is wrong", ""),
    "clean": ("tries the rows as they are", ""),
}
_UNNAMED = "an unnamed model"


class Outcome(NamedTuple):
    incorrect: float
    rejected: float


class Line(NamedTuple):
    """A model, at one threshold or for one class if the results have those."""

    name: str
    before: Outcome | None
    by_epsilon: dict[float, Outcome]

    @property
    def strongest(self) -> Outcome:
        return self.by_epsilon[max(self.by_epsilon)]


def attack_sections(attacks: outputs.AttackTables | None) -> list[dict[str, Any]]:
    titled = {"": attacks} if isinstance(attacks, pd.DataFrame) else attacks or {}
    if not isinstance(titled, Mapping) or not all(
        isinstance(table, pd.DataFrame) and {"epsilon", *Outcome._fields} <= set(table) and len(table)
        for table in titled.values()
    ):
        raise InputError("attacks takes a result of ed.attack, or a mapping from titles to such results.")
    try:
        return [_section(str(title), table) for title, table in titled.items()]
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"An attack's results have a figure that is no number: {error}.") from error


def _section(title: str, table: pd.DataFrame) -> dict[str, Any]:
    method, figures = table.attrs.get("method"), formatting.summarised(table)
    lines = sorted(_lines(table), key=lambda line: line.strongest.incorrect)
    epsilons = sorted({epsilon for line in lines for epsilon in line.by_epsilon})
    action, budget = _METHODS.get(method or "", ("", "epsilon is {epsilon}" * (epsilons != [0])))
    limit = budget.format(epsilon=f"{epsilons[-1]:g}", percent=f"{100 * epsilons[-1]:.3g}%")
    tried, rows = "probes" if method == "one-feature" else "rows", _rows(table)
    # A row's probes are too alike to count as so many trials, and a class has only some of the rows.
    is_doubtful = tried == "rows" and "class" not in table and _could_be_chance(lines, rows)
    doubt = f" On {counted(rows or 0, 'row')}, a difference of that size can be chance." * is_doubtful
    return {
        "title": title or method or "An attack",
        "method": method,
        "action": action,
        "limit": limit,
        "tried": tried,
        "rows": rows,
        "splits": table["split"].nunique() if "split" in table else 1,
        "conclusion": _conclusion(lines, limit, tried) + doubt,
        "epsilons": epsilons,
        "lines": lines,
        "figures": figures,
    }


def _lines(table: pd.DataFrame) -> list[Line]:
    names = (
        table["model"].map(str)
        if "model" in table
        else pd.Series(table.attrs.get("model", _UNNAMED), table.index)
    )
    for key in ("threshold", "class"):
        if key in table:
            names += table[key].map(lambda value, key=key: "" if pd.isna(value) else f", {key} {value}")
    lines = []
    for name, rows in table.groupby(names.to_numpy(), sort=False):
        # Results that version 0.1.0 saved have no clean shares.
        clean = rows.reindex(columns=["clean_incorrect", "clean_rejected"]).dropna()
        by_epsilon = {
            float(key): _medians(each[["incorrect", "rejected"]]) for key, each in rows.groupby("epsilon")
        }
        lines.append(Line(str(name), _medians(clean) if len(clean) else None, by_epsilon))
    return lines


def _medians(shares: pd.DataFrame) -> Outcome:
    """Over the splits."""
    outcome = Outcome(*shares.astype(float).median())
    if not all(0 <= each <= 1 for each in outcome):
        raise ValueError("a share is not from 0 to 1")
    return outcome


def _rows(table: pd.DataFrame) -> int | None:
    if "rows" not in table or table["rows"].isna().all():
        return None
    keys = [name for name in ("model", "epsilon", "threshold", "split") if name in table]
    return int(table.groupby(keys, dropna=False)["rows"].sum().max())


def _could_be_chance(lines: list[Line], rows: int | None) -> bool:
    """Whether the best and the worst differ, but by under two standard errors."""
    low, high = lines[0].strongest.incorrect, lines[-1].strongest.incorrect
    return rows is not None and 0 < high - low < 2 * math.sqrt((low * (1 - low) + high * (1 - high)) / rows)


def _conclusion(lines: list[Line], limit: str, tried: str) -> str:
    def errors(line: Line, of: str = "") -> str:
        before = f" ({percent(line.before.incorrect)} before)" if line.before else ""
        return f"{percent(line.strongest.incorrect)}{of}{before}"

    first, last, of = lines[0], lines[-1], f" of the {tried}"
    if len(lines) == 1:
        text = f"{first.name} is wrong on {errors(first, of)}"
    elif first.strongest.incorrect == last.strongest.incorrect:
        text = f"each is wrong on {percent(first.strongest.incorrect)}{of}"
    else:
        text = f"{first.name} is wrong least often, on {errors(first, of)}, and {last.name} most, on {errors(last)}"
    return f"Where {limit}, {text}." if limit else f"Here, {text}."
