"""Excess against recall, from which to pick how far a model's gates are open."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from edcap_dist.classifiers.gated import GatedClassifier
from edcap_dist.core.errors import InputError
from edcap_dist.report.report import Report

RECALLS = (0.8, 0.9, 0.95, 0.97, 0.98, 0.99, 0.995)


def at_recalls(model: Any, recalls: Iterable[float]) -> dict[str, GatedClassifier]:
    """The model at each recall, which is its name."""
    if not isinstance(model, GatedClassifier) or not model.is_calibrated:
        raise InputError("A curve takes a fitted Guard, or an EnAE that is not of the plain form.")
    models = {float(each.recall): each for each in map(model.at, recalls)}
    if not models:
        raise InputError("A curve needs at least one recall.")
    return {str(recall): models[recall] for recall in sorted(models)}


def curve_table(reports: Iterable[Report]) -> pd.DataFrame:
    lines = {
        float(each.name): {
            "excess": each.excess,
            "deficit": each.deficit,
            "accepted_share": each.accepted_share,
            "test_recall": each.recall,
        }
        for each in reports
    }
    return pd.DataFrame.from_dict(lines, "index").dropna(axis=1, how="all").rename_axis("recall")
