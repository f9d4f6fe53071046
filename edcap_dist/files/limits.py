"""The most that the readers take. docs/limits.md states these, with the limits of a scan."""

from edcap_dist.core.errors import InputError

MOST_ROWS = 50_000_000
MOST_COLUMNS = 100_000
MOST_CELLS = 500_000_000
# Pixels times channels, over all images: 4 GiB as float32, twice the largest EMNIST set.
MOST_PIXELS = 2**30

LONGEST_LINE = 2**22
# Arrow's strings and protobuf's messages both end just short of 2 GiB.
TEXT_BYTES = MODEL_BYTES = 2**31 - 2**10
# Parquet files and archives of images.
BINARY_BYTES = 2**32
# Recipes and jobs.
SETTINGS_BYTES = 2**20
# Saved grids and reports.
JSON_BYTES = 2**27


def check_shape(rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(f"the table has {columns:,} columns; the limit is {MOST_COLUMNS:,}")
    for count, most, noun in ((rows, MOST_ROWS, "rows"), (rows * columns, MOST_CELLS, "cells")):
        if count > most:
            raise InputError(
                f"the table has more than {most:,} {noun}, which is the limit; use a sample of it"
            )


def check_line(number: int, size: int) -> None:
    if size >= LONGEST_LINE:
        raise InputError(f"line {number} takes {LONGEST_LINE >> 20} MiB or more, which is the limit")


def check_pixels(count: int) -> None:
    if count > MOST_PIXELS:
        raise InputError(
            f"the images have more than {MOST_PIXELS:,} pixel values, which is the limit; use fewer or smaller ones"
        )


def check_bytes(size: int, limit: int) -> None:
    if size > limit:
        amount = f"{limit / 2**30:.3g} GiB" if limit >= 2**30 else f"{limit / 2**20:.3g} MiB"
        raise InputError(f"its contents take more than {amount}, which is the limit")
