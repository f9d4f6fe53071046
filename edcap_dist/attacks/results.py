"""Counts what became of the attacked rows, and lays the counts and the rows out as tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from edcap_dist.attacks.search import Search
from edcap_dist.attacks.victim import Victim
from edcap_dist.core import criterion

SHARES = ("correct", "rejected", "incorrect")
# The shares among the rows as they were before the attack.
_CLEAN = ("clean_rejected", "clean_incorrect")
_CHANGES = ("new_errors", "new_rejections", "already_wrong")
_COUNTS = ("rows", *SHARES, *_CLEAN, *_CHANGES, "no_start", "predicted")


class Kept(NamedTuple):
    """The points that are kept to be saved. Each field has a value for each point."""

    row: np.ndarray
    epsilon: np.ndarray  # its position
    truth: np.ndarray
    answer: np.ndarray
    size: np.ndarray
    points: np.ndarray


class Judged(NamedTuple):
    """What one model made of the points that a search gave for one batch."""

    first: int  # the number of the batch's first row
    epsilon: int  # its position
    truth: np.ndarray
    before: np.ndarray  # (thresholds, points): the answers to the source rows
    after: np.ndarray  # the same for the points
    unstarted: np.ndarray | None
    kept: Kept | None

    def or_stronger(self, other: "Judged", classes: int) -> "Judged":
        """A copy with the other's point for each row where that fools the model at more thresholds."""
        own, its = (((each.after != self.truth) & (each.after < classes)).sum(0) for each in (self, other))
        better, kept = its > own, self.kept
        if kept and other.kept:
            offered = other.kept._replace(epsilon=kept.epsilon)
            kept = Kept(*(np.where(better, new.T, old.T).T for new, old in zip(offered, kept, strict=True)))
        unstarted = None if self.unstarted is None else self.unstarted & ~better
        return self._replace(after=np.where(better, other.after, self.after), unstarted=unstarted, kept=kept)


@dataclass
class AttackCounts:
    """What one judge made of the points so far."""

    counts: np.ndarray  # (epsilons, thresholds, classes + 1, _COUNTS), by true class but for "predicted"
    kept: list[Kept] = field(default_factory=list)
    needs_starts: bool = False
    uncounted: list[Judged] = field(default_factory=list)  # they wait for the searches of other models

    @classmethod
    def empty(cls, search: Search, judge: Victim) -> Self:
        shape = len(search.epsilons), max(1, len(judge.thresholds)), len(judge.classes) + 1, len(_COUNTS)
        return cls(np.zeros(shape, np.int64))

    def count(self, judged: Judged) -> None:
        labels, truth = self.counts.shape[2], judged.truth
        self.needs_starts |= judged.unstarted is not None
        self.kept += [judged.kept] if judged.kept else []
        for counts, old, new in zip(self.counts[judged.epsilon], judged.before, judged.after, strict=True):
            rejected, was_right = new == labels - 1, old == truth
            correct, incorrect = ~rejected & (new == truth), ~rejected & (new != truth)
            changes = was_right & incorrect, was_right & rejected & (new != old), ~was_right & (new != truth)
            clean = old == labels - 1, (old != labels - 1) & ~was_right
            unstarted = slice(0) if judged.unstarted is None else judged.unstarted
            kinds = correct, rejected, incorrect, *clean, *changes, unstarted
            chosen = [truth, *(truth[each] for each in kinds)]
            counts += np.column_stack([np.bincount(each, minlength=labels) for each in (*chosen, new)])

    def merge(self, other: "AttackCounts") -> None:
        self.counts += other.counts
        self.kept += other.kept
        self.needs_starts |= other.needs_starts
        self.uncounted += other.uncounted

    def count_strongest(self, others: Sequence["AttackCounts"]) -> None:
        """Counts each row once, by the best point of any search within the budget. The own search wins a tie."""
        classes, best = self.counts.shape[2] - 1, dict[tuple[int, int], Judged]()
        for judged in (each for counts in (self, *others) for each in counts.uncounted):
            place = judged.first, judged.epsilon
            best[place] = best[place].or_stronger(judged, classes) if place in best else judged
        for first, epsilon in sorted(best):
            if epsilon:
                best[first, epsilon] = best[first, epsilon].or_stronger(best[first, epsilon - 1], classes)
            self.count(best[first, epsilon])
        self.uncounted = []


@dataclass(frozen=True)
class AttackResult:
    """One model's results. `rows` has the position of each attacked row among all those given."""

    search: Search
    judge: Victim
    totals: AttackCounts
    rows: np.ndarray

    def table(self, per_class: bool) -> pd.DataFrame:
        """A line for each epsilon and threshold, and if asked for each class that has rows."""
        lines = []
        thresholds: Sequence[float | None] = (*self.judge.thresholds,) or (None,)
        for epsilon, by_threshold in zip(self.search.epsilons, self.totals.counts, strict=True):
            for threshold, counts in zip(thresholds, by_threshold, strict=True):
                line: dict[str, Any] = {"epsilon": epsilon}
                if threshold is not None:
                    line["threshold"] = threshold
                present = np.flatnonzero(counts[:, 0]).tolist()
                if per_class:
                    labels = [*self.judge.classes, None]
                    for each in present:
                        lines.append(line | {"class": labels[each]} | self._figures(counts, [each], True))
                else:
                    lines.append(line | self._figures(counts, present, self.search.probes))
        return pd.DataFrame(lines)

    @property
    def kept(self) -> Kept:
        """The kept points by epsilon and then by row, whatever order the workers finished in."""
        kept = Kept(*map(np.concatenate, zip(*self.totals.kept, strict=True)))
        order = np.lexsort((kept.row, kept.epsilon))
        return Kept(*(each[order] for each in kept))

    def kept_rows(self) -> pd.DataFrame:
        """The points in the user's units, after columns that say where each came from and what it got."""
        kept = self.kept
        labels = pd.Series([*self.judge.classes, None], dtype=object).convert_dtypes().array
        about = {
            "row": self.rows[kept.row],
            "epsilon": np.array(self.search.epsilons, np.float64)[kept.epsilon],
            "distance": kept.size,
            "label": labels.take(kept.truth),
            "answer": labels.take(kept.answer),
        }
        features = self.search.space.table(kept.points).set_axis(self.search.space.grid.names, axis=1)
        return pd.concat([pd.DataFrame(about).add_prefix("attack."), features], axis=1)

    def _figures(self, counts: np.ndarray, classes: list[int], detailed: bool) -> dict[str, float]:
        total = dict(zip(_COUNTS, counts[classes].sum(axis=0).tolist(), strict=True))
        shares = (*SHARES, "no_start") if self.totals.needs_starts else SHARES
        figures = {name: total[name] / total["rows"] for name in shares} | {"rows": total["rows"]}
        if self.search.has_budget:
            figures |= {name: total[name] / total["rows"] for name in _CLEAN}
        if not detailed:
            return figures
        figures |= {name: total[name] for name in _CHANGES}
        columns = [_COUNTS.index(name) for name in ("rows", "predicted", "correct")]
        real = [each for each in classes if each < len(self.judge.classes)]
        scores = pd.DataFrame([criterion.score_test_rows(*counts[each, columns].tolist()) for each in real])
        return figures | scores.mean(skipna=False).to_dict()
