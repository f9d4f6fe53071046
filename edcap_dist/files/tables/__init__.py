"""Users' tables, from files or from memory, as features and labels. docs/data.md gives the rules.

`opening` tells a file's format. Text and workbooks pass through `layout` (the header), `rows` and `columns` (their
types). `reading` then chooses the features and the `target`. `arrays` checks data that is already in memory.
"""

from edcap_dist.files.tables.arrays import ImageTable, are_images, as_table, image_table
from edcap_dist.files.tables.reading import read_table
from edcap_dist.files.tables.table import Table

__all__ = ["ImageTable", "Table", "are_images", "as_table", "image_table", "read_table"]
