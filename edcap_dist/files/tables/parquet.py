"""A Parquet file as a DataFrame."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from edcap_dist.core.errors import InputError
from edcap_dist.files import limits


def read_parquet(data: bytes) -> pd.DataFrame:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        _check_stated_size(file.metadata)
        # Text stays in its dictionaries until its size is known, since one long value may fill a column.
        texts = [index for index, column in enumerate(file.schema) if column.physical_type == "BYTE_ARRAY"]
        table = pq.ParquetFile(
            pa.BufferReader(data),
            metadata=file.metadata,
            read_dictionary=texts,
            page_checksum_verification=True,
        ).read()
        table.validate(full=True)
        if table.num_rows != file.metadata.num_rows:
            raise ValueError(f"it has {table.num_rows:,} of its {file.metadata.num_rows:,} rows")
        limits.check_bytes(sum(map(_text_bytes, table.columns)), limits.TEXT_BYTES)
        fields = list(map(_without_view, file.schema_arrow))
        return table.cast(pa.schema(fields, file.schema_arrow.metadata)).to_pandas()
    except InputError:
        raise
    except Exception as error:  # Arrow follows pandas' description of the frame without checking it.
        raise InputError(f"the Parquet file is damaged or incomplete ({error})") from None


def _check_stated_size(metadata: pq.FileMetaData) -> None:
    limits.check_shape(metadata.num_rows, metadata.num_columns)
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    limits.check_bytes(sum(group.total_byte_size for group in groups), limits.BINARY_BYTES)
    # A cell may hold a list.
    lists = [index for index, column in enumerate(metadata.schema) if column.max_repetition_level]
    values = sum(group.column(index).num_values for group in groups for index in lists)
    limits.check_bytes(8 * values, limits.BINARY_BYTES)


def _text_bytes(column: pa.ChunkedArray) -> int:
    if not pa.types.is_dictionary(column.type):
        return 0
    sizes = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
    return sum(pc.sum(each, min_count=0).as_py() for each in sizes)


def _without_view(field: pa.Field) -> pa.Field:
    """The field with a plain type in place of a view, since Arrow has no cast from a dictionary to a view."""
    if pa.types.is_string_view(field.type):
        return field.with_type(pa.string())
    return field.with_type(pa.binary()) if pa.types.is_binary_view(field.type) else field
