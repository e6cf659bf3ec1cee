"""Writing tables as CSV or Parquet, piece by piece, so that the file appears whole or not at all."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from edge.contracts.errors import PolarpulseError
from edge.contracts.files import replacing

SUFFIXES = (".csv", ".parquet")
# A spreadsheet runs a cell that starts with one of these, quoted or not.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_tables(tables: Iterator[pa.Table], path: Path) -> int:
    """Write tables of one schema in the format that the suffix names. Returns the number of rows."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise PolarpulseError(f"{path}: the name must end in {' or '.join(SUFFIXES)}, which picks the format")
    if suffix == ".csv":
        tables = map(_as_spreadsheet_text, tables)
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


def _as_spreadsheet_text(table: pa.Table) -> pa.Table:
    return pa.table([_defused(column) for column in table.columns], [*map(_defused_text, table.column_names)])


def _defused(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type != pa.string():
        return column
    values = column.unique()
    texts = values.to_pylist()
    defused = [text and _defused_text(text) for text in texts]
    return column if defused == texts else pa.array(defused, pa.string()).take(pc.index_in(column, values))


def _defused_text(text: str) -> str:
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
