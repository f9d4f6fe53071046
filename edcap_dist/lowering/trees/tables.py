"""What trees are given: any numbers, and in the boosters also pandas categories, which they turn into codes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.graph import nodes
from edcap_dist.lowering.columns import Columns, Source
from edcap_dist.lowering.protocol import NotLowered


def numbers(x: Source) -> nodes.Node:
    """Trees only compare, so unlike other models they may be given float32."""
    return x.node if isinstance(x, Columns) else x


def category_columns(x: Source) -> list[int]:
    table = x.table if isinstance(x, Columns) else None
    kinds = table.dtypes if isinstance(table, pd.DataFrame) else []
    return [column for column, kind in enumerate(kinds) if isinstance(kind, pd.CategoricalDtype)]


def coded(x: Source, known: Sequence[Sequence[Any]] | None) -> nodes.Node:
    """`known`: the levels that the model has for each of the `category_columns`, if it keeps them."""
    if not isinstance(x, Columns) or not (columns := category_columns(x)):
        return numbers(x)
    table = x.table.copy()
    for number, position in enumerate(columns):
        column = table.iloc[:, position]
        codes = (column if known is None else column.cat.set_categories(known[number])).cat.codes
        if codes.min() < 0:
            raise NotLowered(f"{column.name} has a level that it was not trained on")
        table.isetitem(position, codes.astype(np.float64))
    return replace(x, table=table).node
