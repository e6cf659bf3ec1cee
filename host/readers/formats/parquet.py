"""Parquet tables, with a row per sample."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from edge.contracts.documents import parse_json
from host.readers.arrays import column_of
from host.readers.columns import is_id_name
from host.readers.table import HEAD_ROWS, RawTable, ReadOptions, RowBlock, format_list, interleave

_KIND = "Parquet"
_BATCH_ROWS = 1 << 16


def open_table(options: ReadOptions, stack: ExitStack) -> RawTable:
    with options.translate_errors(_KIND):
        file = stack.enter_context(pq.ParquetFile(options.path, buffer_size=1 << 20, pre_buffer=False))
        schema = file.schema_arrow
        options.require_few_columns(len(schema))
        fields = [field for field in schema if _is_number(field) or _is_time(field) or is_id_name(field.name)]
        if not fields or not file.metadata.num_rows:
            found = format_list(f"{field.name} ({field.type})" for field in schema)
            raise options.no_signal(f"holds no rows of numbers, only {found}; save a row per sample")
        head = next(file.iter_batches(HEAD_ROWS, columns=[field.name for field in fields]))
        shared = _settings(schema.metadata)
        columns = [
            column_of(field.name, _values(head[field.name]), shared | _settings(field.metadata))
            for field in fields
        ]
    for column, field in zip(columns, fields, strict=True):
        if _is_time(field):
            column.name, column.unit, column.gain = "time", field.type.unit, None

    def read(chosen: list[int], key: int | None) -> Iterator[RowBlock]:
        names, done = [fields[k].name for k in (chosen if key is None else [*chosen, key])], 0
        with options.translate_errors(_KIND):
            for batch in file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
                for name in names:
                    if batch[name].null_count:
                        row = done + batch[name].is_null().index(True).as_py() + 1
                        raise options.error(f"row {row:,}: column '{name}' is empty; it needs a value")
                vectors = [_values(batch[name]) for name in names]
                yield from interleave(vectors[: len(chosen)], None if key is None else vectors[-1])
                done += len(batch)

    return RawTable(_KIND, columns, file.metadata.num_rows, read, columns[-1].head.dtype.name)


def _is_number(field: Any) -> bool:
    return bool(pa.types.is_integer(field.type) or pa.types.is_floating(field.type))


def _is_time(field: Any) -> bool:
    return bool(pa.types.is_timestamp(field.type) or pa.types.is_duration(field.type))


def _values(column: Any) -> NDArray[Any]:
    values: NDArray[Any] = column.to_numpy(zero_copy_only=False)
    return values.view(np.int64) if values.dtype.kind in "mM" else values


def _settings(metadata: dict[bytes, bytes] | None) -> dict[str, Any]:
    """The file's or a column's own, and those of the pandas frame that was saved."""
    settings: dict[str, Any] = {}
    for key, value in (metadata or {}).items():
        text = value.decode(errors="replace")
        try:
            settings[key.decode(errors="replace")] = float(text)
        except ValueError:
            settings[key.decode(errors="replace")] = text
    return settings | dict(parse_json(settings.get("PANDAS_ATTRS", "{}")))
