"""A job's rows: its training and held-out parts, and the foreign rows of its attacks."""

from dataclasses import replace

import numpy as np
from sklearn.model_selection import train_test_split

from edcap_dist.audit.attack import first_rows
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import TableOptions
from edcap_dist.files.tables import ImageTable, Table
from edcap_dist.job.definition import Job
from edcap_dist.job.steps import read_rows


def outside_rows(source: str, like: Table) -> Table:
    """Rows of no class. A table needs the job's features, by name or as its first columns, and no labels."""
    if isinstance(like, ImageTable):
        return replace(read_rows(source, TableOptions()), y=None)
    columns = [str(name if like.named else position) for position, name in enumerate(like.X, 1)]
    return read_rows(source, TableOptions(features=columns, unlabelled=True))


def split_rows(job: Job, split: int, table: Table, test: Table | None) -> tuple[Table, Table | None]:
    if job.holdout and test is None:
        seed = (job.seed + split) % 2**32
        try:
            parts = train_test_split(
                np.arange(len(table.X)), test_size=job.holdout, random_state=seed, stratify=table.y
            )
        except ValueError as error:
            raise InputError(
                f"Cannot hold out {job.holdout:g} of each class: {error} With holdout = 0, none is."
            ) from error
        table, test = (_taking(table, np.sort(rows)) for rows in parts)
    return _taking(table, first_rows(table, job.training_rows)) if job.training_rows else table, test


def _taking(table: Table, rows: np.ndarray) -> Table:
    return replace(table, X=table.X.iloc[rows], y=None if table.y is None else table.y.iloc[rows])
