"""Reading tables, beside pandas: python -m benchmarks.tables

Each figure is the best of three calls in a warm process, in seconds.
"""

import tempfile
from functools import partial
from pathlib import Path
from timeit import repeat

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import edcap_dist as ed
from edcap_dist.files.tables import as_table

# Rows, features and classes.
SHAPES = [(150, 4, 3), (100_000, 10, 100), (1_000_000, 10, 1000), (200, 2000, 100), (200, 20_000, 100)]


def main():
    print(
        "| rows | features | classes | CSV | `pd.read_csv` | Parquet | `pd.read_parquet` | DataFrame | array |"
    )
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as folder:
        csv, parquet = Path(folder, "a.csv"), Path(folder, "a.parquet")
        for rows, features, count in SHAPES:
            random, classes = np.random.default_rng(1), [f"kind {n}" for n in range(count)]
            X, y = random.normal(size=(rows, features)).round(4), random.choice(classes, rows)
            frame = pd.DataFrame(X).add_prefix("feature ").assign(label=y)
            pyarrow.csv.write_csv(pa.table(frame), csv)
            frame.to_parquet(parquet)
            read = partial(ed.read_table, classes=classes)
            calls = [
                (read, csv),
                (pd.read_csv, csv),
                (read, parquet),
                (pd.read_parquet, parquet),
                (read, frame),
            ]
            seconds = [min(repeat(partial(*call), number=1, repeat=3)) for call in [*calls, (as_table, X, y)]]
            print(
                f"| {rows:,} | {features:,} | {count:,} |", *(f"{each:.2g} |" for each in seconds), flush=True
            )


if __name__ == "__main__":
    main()
