"""The tables that a job leaves in its output, as Parquet and Markdown, and the curves drawn from them."""

from collections.abc import Mapping, Sequence

import pandas as pd

from edcap_dist.audit.attack import as_parquet
from edcap_dist.report.comparison import Comparison
from edcap_dist.report.frames import markdown
from edcap_dist.report.report import Report
from edcap_dist.store.locations import Location


def scan_table(reports: Sequence[Report]) -> pd.DataFrame:
    return (
        Comparison(reports)
        .table.drop(columns=["engine", "exact", "rank", "why_unranked"], errors="ignore")
        .astype(float)
        .reset_index()
    )


def write_tables(output: Location, tables: Mapping[str, pd.DataFrame]) -> None:
    for name, table in tables.items():
        files = {
            output / "tables" / f"{name}.parquet": as_parquet(table),
            output / "tables" / f"{name}.md": f"{markdown(table)}\n".encode(),
        }
        if "threshold" in table and "class" not in table:
            from edcap_dist.job.figures import threshold_curves

            files[output / "figures" / f"{name}.thresholds.png"] = threshold_curves(table)
        for file, content in files.items():
            file.update(content)
