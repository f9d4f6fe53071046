"""Grids that a test can check cell by cell are too small for pruning to be tried, or to pay."""

import math

from edcap_dist.engines.pruning import survey
from edcap_dist.scanning import plan


def force_pruning(monkeypatch, leaf_cells=64):
    monkeypatch.setattr(plan, "_SURVEY_SHARE", math.inf)
    monkeypatch.setattr(survey.Survey, "best", lambda self: self.at(leaf_cells))
    monkeypatch.setattr(survey, "_WORTH_IT", math.inf)
