"""What a guard made of a table of new rows: a summary, a gate, and the rejected rows with their reasons."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from edcap_dist.core.values import counted, listed
from edcap_dist.files.tables.new_rows import NewRows
from edcap_dist.report.formatting import literal
from edcap_dist.report.outputs import distinct

FORMAT, _VERSION = "edcap-dist-check", 1
_SHOWN_COLUMNS = 8


@dataclass(frozen=True)
class CheckedRows:
    """The rejected rows of a file."""

    rows: NewRows
    recall: float
    reasons: pd.DataFrame  # column, expected and reason, by the position of each rejected row

    @classmethod
    def of(cls, guard: Any, rows: NewRows) -> Self:
        found = guard.explain(rows.X)
        # A row with a value too many is read wrongly, so it is rejected whatever the gates say.
        for row, fault in rows.source.shifted.items():
            found.loc[row, ["accepted", "column", "expected", "reason"]] = False, "", "", f"the row {fault}"
        return cls(rows, float(guard.recall), found.loc[~found.accepted, ["column", "expected", "reason"]])

    @property
    def share(self) -> float:
        return len(self.reasons) / len(self.rows.X)

    def table(self) -> pd.DataFrame:
        """Each rejected row's place in the file, its reason, and then its own cells."""
        own = self.rows.as_written(self.reasons.index.to_numpy())
        places = [int(self.rows.source.row_name(row).split()[-1]) for row in self.reasons.index]
        ours = self.reasons.reset_index(drop=True)
        ours.insert(0, self.rows.source.row_name(0).split()[0], places)
        names = distinct([*own.columns, *(f"rejected.{name}" for name in ours.columns)])
        return pd.concat([ours.set_axis(names[own.shape[1] :], axis=1), own], axis=1)

    def summary(self) -> str:
        lines = [
            f"Rejected {len(self.reasons):,} of {counted(len(self.rows.X), 'row')} ({self.share:.1%}). "
            f"Of rows like its training rows, the guard rejects about {1 - self.recall:.1%}."
        ]
        shown, others = self._by_column[:_SHOWN_COLUMNS], self._by_column[_SHOWN_COLUMNS:]
        for column, count in shown.items():
            row = self.reasons.index[np.argmax(self.reasons.column == column)]
            blamed = f"for {column}" if column else "that are malformed"
            example = f"{self.rows.source.row_name(row)}: {self.reasons.reason[row]}"
            lines.append(f"{count:>{len(f'{shown.iloc[0]:,}') + 2},} {blamed}, such as {example}")
        if len(others):
            lines.append(f"  and {others.sum():,} for {listed(map(str, others.index))}")
        return "\n".join(map(literal, lines))

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": _VERSION,
            "rows": len(self.rows.X),
            "rejected": len(self.reasons),
            "rejected_share": self.share,
            "recall": self.recall,
            "columns": self._by_column.to_dict(),
        }

    @cached_property
    def _by_column(self) -> pd.Series:
        return self.reasons.column.value_counts()
