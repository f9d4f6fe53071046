"""The results of several models on one grid."""

from collections.abc import Iterable, Iterator, Mapping

import pandas as pd

from edcap_dist.criterion import MEASURES
from edcap_dist.report import text
from edcap_dist.report.estimate import ENDS
from edcap_dist.report.report import Report

_COLUMNS = (*MEASURES, "accepted_share", "precision", "recall", "f_score", "engine")
_OF_ESTIMATES = ("exact", *ENDS, "log10_excess", "log10_approx")


class Comparison(Mapping[str, Report]):
    """Each model's report, by name."""

    def __init__(self, reports: Iterable[Report]) -> None:
        self._reports = {report.name: report for report in reports}

    def __getitem__(self, name: str) -> Report:
        return self._reports[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reports)

    def __len__(self) -> int:
        return len(self._reports)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each model, with the figures that any of them has."""
        columns = _COLUMNS if all(report.exact for report in self.values()) else (*_COLUMNS, *_OF_ESTIMATES)
        rows = [{name: getattr(report, name, None) for name in columns} for report in self.values()]
        known = [name for name in columns if any(row[name] is not None for row in rows)]
        return pd.DataFrame(rows, index=pd.Index(list(self), name="model"), columns=known)

    def __repr__(self) -> str:
        return text.plain(text.comparison(self))
