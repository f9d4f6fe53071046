"""Users' tables, from files or from memory, as features and labels. docs/data.md gives the rules.

A file passes through `sources` (`text`, `workbooks` or `parquet`), `layout`, `rows`, `columns`, `roles` and `target`;
`reading` joins them.
"""

from edcap_dist.files.tables.arrays import as_table
from edcap_dist.files.tables.reading import read_table
from edcap_dist.files.tables.table import Table

__all__ = ["Table", "as_table", "read_table"]
