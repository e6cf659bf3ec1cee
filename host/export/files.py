"""Writing tables as CSV or Parquet, piece by piece, so that the file appears whole or not at all."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from edge.contracts.errors import PolarpulseError
from edge.contracts.files import replacing

SUFFIXES = (".csv", ".parquet")
# CSV injection: a spreadsheet runs a cell that starts with one of these, quoted or not.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def write_tables(tables: Iterator[pa.Table], path: Path) -> int:
    """Write tables of one schema in the format that the suffix names. Returns the number of rows."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise PolarpulseError(f"{path}: the name must end in {' or '.join(SUFFIXES)}, which picks the format")
    if suffix == ".csv":
        tables = map(_escape_formulas, tables)
    first, rows = next(tables), 0
    text_columns = [field.name for field in first.schema if field.type == pa.string()]
    with replacing(path) as scratch, scratch.open("wb") as file:
        if suffix == ".csv":
            writer = pyarrow.csv.CSVWriter(file, first.schema)
        else:
            # Measurements hardly ever repeat, and trying a dictionary on them takes most of the time.
            writer = pyarrow.parquet.ParquetWriter(file, first.schema, use_dictionary=[*text_columns, "run"])
        with writer:
            for table in chain([first], tables):
                writer.write_table(table)
                rows += len(table)
    return rows


def _escape_formulas(table: pa.Table) -> pa.Table:
    return pa.table(
        [_escape_column(column) for column in table.columns], [*map(_escape_text, table.column_names)]
    )


def _escape_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type != pa.string():
        return column
    values = column.unique()
    texts = values.to_pylist()
    escaped = [text and _escape_text(text) for text in texts]
    return column if escaped == texts else pa.array(escaped, pa.string()).take(pc.index_in(column, values))


def _escape_text(text: str) -> str:
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
