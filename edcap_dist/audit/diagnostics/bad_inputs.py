"""How a model answers what it should not: corrupted rows, the user's outliers, and random points."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.audit.diagnostics.points import PointLabeller, spread
from edcap_dist.core.corruptions import OFTEN_RAISING, Corruptions, Fault, with_categories
from edcap_dist.core.errors import InputError
from edcap_dist.lowering.calling.labellers import ModelLabeller, Network
from edcap_dist.lowering.calling.library import has_probabilities
from edcap_dist.lowering.calling.outputs import are_logits
from edcap_dist.lowering.lower import wrapped
from edcap_dist.store.findings import OUTLIERS, Confidence, Trial

# For each kind, the most calls that look for the rows on which a model raises.
_MOST_CALLS = 64
# A model that cannot take missing values or new levels shows that in so many calls.
_FEW_CALLS = 8
_FEW_ROWS, _SCORED_ROWS = 32, 256
_INVALID = "an output that is NaN or no class"


@contextmanager
def _silenced() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


class _Answers:
    """What becomes of some rows. One on which the model raises costs the others nothing."""

    def __init__(self, own: ModelLabeller, count: int) -> None:
        self._own = own
        self.tried, self.accepted = np.zeros(count, bool), np.zeros(count, bool)
        self.errors: dict[int, str] = {}  # by row

    def ask(self, table: pd.DataFrame, positions: np.ndarray) -> bool:
        """Whether one call for all these rows succeeds."""
        try:
            self.accepted[positions] = self._own.label_rows(table) < self._own.classes
        except Exception as error:
            if len(positions) == 1:
                # Only the type is kept, since a message may quote the row.
                is_invalid = isinstance(error, InputError) and error.__cause__ is None
                self.errors[positions[0]] = (
                    _INVALID if is_invalid else type(error.__cause__ or error).__name__
                )
                self.tried[positions] = True
            return False
        self.tried[positions] = True
        return True

    def search(self, table: pd.DataFrame, positions: np.ndarray, patience: int = _MOST_CALLS) -> None:
        """Asks about rows that are in a random order, in batches that grow while the model does not raise.

        The rows that the calls reach are a fair sample. It ends after `patience` calls if all have raised.
        """
        if self.ask(table, positions):
            return
        done, size = 0, 1
        for calls in range(1, max(patience, _MOST_CALLS) + 1):
            batch = positions[done : done + size]
            size = 2 * size if self.ask(table.iloc[done : done + size], batch) else max(1, len(batch) // 2)
            done += int(self.tried[batch].sum())
            if done == len(positions) or (calls == patience and self.errors.keys() >= set(positions[:calls])):
                return

    def trials(self, faults: Sequence[Fault], fault_of: np.ndarray) -> tuple[Trial, ...]:
        raised = np.array(list(self.errors), np.int64)
        first = {int(fault_of[row]): error for row, error in reversed(self.errors.items())}
        counts = (
            np.bincount(fault_of[each], minlength=len(faults)).tolist()
            for each in (self.tried, self.accepted, raised)
        )
        return tuple(
            Trial(fault.kind, fault.case, rows, accepted, errors, first.get(at))
            for at, (fault, rows, accepted, errors) in enumerate(zip(faults, *counts, strict=True))
        )


@_silenced()
def corrupted_rows(own: ModelLabeller, made: Corruptions, can_reject: bool) -> tuple[Trial, ...]:
    """A trial for each fault. A model that does not raise is called at most three times."""
    answers, kinds = _Answers(own, len(made.fault_of)), made.positions()
    usual = [positions for kind, positions in kinds.items() if kind not in OFTEN_RAISING]
    # A model that cannot reject can only raise, and a row or two with each fault show whether it does.
    first = (
        usual
        if can_reject
        else [each[: max(_FEW_ROWS, 2 * len(set(made.fault_of[each].tolist())))] for each in usual]
    )
    if usual and not answers.ask(made.table(together := np.concatenate(first)), together):
        for positions in usual:
            answers.search(made.table(positions), positions)
    for kind in OFTEN_RAISING:
        if kind in kinds:
            answers.search(made.table(kinds[kind]), kinds[kind], _FEW_CALLS)
    return answers.trials(made.faults, made.fault_of)


@_silenced()
def given_outliers(own: ModelLabeller, rows: pd.DataFrame, like: pd.DataFrame | None) -> Trial:
    """The user chose these rows, so the search goes much further than for corruptions."""
    answers, order = _Answers(own, len(rows)), np.random.default_rng(0).permutation(len(rows))
    answers.search(_typed_like(rows.iloc[order], like), order, 16 * _MOST_CALLS)
    return answers.trials([Fault(OUTLIERS)], np.zeros(len(rows), np.int64))[0]


@_silenced()
def confidence(model: Any, labeller: PointLabeller, X: pd.DataFrame | None) -> Confidence | None:
    """None for a model that has no probabilities, or that fails off the cells' centres."""
    own, space = labeller.own, labeller.space
    # An estimator's `predict` gives labels.
    if labeller.classes < 2 or (hasattr(model, "predict") and not has_probabilities(model)):
        return None
    score = getattr(model, "predict_proba", own.predict)
    count = min(_SCORED_ROWS, labeller.batch)
    points = space.draw(np.random.default_rng(0), count)
    if X is not None:
        real = space.points(X.iloc[spread(np.arange(len(X)), count)])
        points = np.vstack([points, real[~space.outside(real).any(axis=1)]])
    try:
        score = score.scoring() if isinstance(score, Network) else score
        scores = np.asarray(score(own.feed.rows(space.table(points)))).reshape(len(points), -1)
        logits = are_logits(scores, own.decoder.threshold)
    except Exception:
        return None
    # Another model's scores, such as distances, need not be logits.
    if logits and not isinstance(wrapped(model), Network):
        return None
    parts = np.split(_largest_probability(scores, logits), [count])
    medians = [float(np.median(part)) for part in parts if len(part)]
    return Confidence(*medians) if np.isfinite(medians).all() else None


def _typed_like(rows: pd.DataFrame, like: pd.DataFrame | None) -> pd.DataFrame:
    """A booster raises on plain text where it was fitted on categories, and that must not pass for rejecting."""
    rows = rows.copy()
    for at, kind in enumerate(() if like is None else like.dtypes):
        if isinstance(kind, pd.CategoricalDtype):
            rows.isetitem(at, with_categories(rows.iloc[:, at].to_numpy(object), kind))
    return rows


def _largest_probability(scores: np.ndarray, logits: bool) -> np.ndarray:
    if scores.shape[1] == 1:
        scores = np.hstack([scores, 0 * scores if logits else 1 - scores])
    largest = scores.max(axis=1, keepdims=True)
    return 1 / np.exp(scores - largest).sum(axis=1) if logits else largest.clip(0, 1)
