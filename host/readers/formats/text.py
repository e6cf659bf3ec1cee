"""Text tables, read by pandas a piece at a time once their dialect is known."""

import csv
import io
import json
import re
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any, TextIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from host.readers.columns import is_id_name
from host.readers.formats.text_dialects import (
    LVM_SIGNATURE,
    MAX_HEADER_LINES,
    SPACES,
    Notation,
    decimal_hint,
    is_missing_value,
    is_number,
    lvm_layout,
)
from host.readers.formats.text_sniffer import find_layout
from host.readers.headers import rate_from_settings
from host.readers.table import HEAD_ROWS, Column, RawTable, ReadOptions, RowBlock, interleave

MAX_LINE_LENGTH = 100_000
PIECE_LENGTH = 4 << 20
_HEAD_LENGTH = 1 << 18
_LAYOUT_LINES = MAX_HEADER_LINES + 300


def open_table(options: ReadOptions, stack: ExitStack) -> RawTable:
    table = _TextFile(options)
    layout, columns = table.layout, []
    with closing(table.frames(_HEAD_LENGTH)) as frames:
        head = next(frames, None)
    if head is None:
        raise options.no_signal("holds no samples below its header; export it again")
    head = head[:HEAD_ROWS]
    for k, name in layout.names.items():
        values = table.values(head, k)
        # A cell that is not a number is reported later, with its line, when it is read.
        if not values.dtype.hasobject and np.isfinite(values).any():
            values = values[np.isfinite(values)]
        rate = rate_from_settings(layout.column_settings.get(k, layout.settings))
        columns.append(
            Column(name, values, "ns" if k in layout.timestamps else layout.units.get(k), rate=rate)
        )
    return RawTable(table.format, columns, None, table.read, "text")


class _TextFile:
    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        with options.path.open("rb") as file:
            start = file.read(len(LVM_SIGNATURE))
        self._encoding: str = json.detect_encoding(start)
        if start.lower() == LVM_SIGNATURE.encode():
            # LabVIEW writes the code page of Windows.
            self._encoding = "cp1252"
        with self._opened() as file:
            lines = [line.rstrip("\n") for line in islice(iter(lambda: self._line(file), ""), _LAYOUT_LINES)]
        if any("\0" in line for line in lines):
            raise options.error("not a text table, whatever its name; export it as CSV")
        if lines and lines[0].lower().startswith(LVM_SIGNATURE):
            self.format, self.layout = "LVM", lvm_layout(lines, options)
        else:
            try:
                self.format, self.layout = "text", find_layout(lines, options)
            except csv.Error as error:
                raise options.error(f"not valid CSV: {error}") from None
        self._ids = [k for k, name in self.layout.names.items() if is_id_name(name)]

    def _opened(self) -> TextIO:
        return self._options.path.open(encoding=self._encoding, errors="replace")

    def _line(self, file: TextIO) -> str:
        line = file.readline(MAX_LINE_LENGTH + 1)
        if len(line) > MAX_LINE_LENGTH:
            raise self._options.error(
                f"has a line of over {MAX_LINE_LENGTH:,} characters, which is the limit; save a row per "
                "sample and a column per channel"
            )
        return line

    def frames(self, length: int) -> Generator[pd.DataFrame, None, None]:
        """Rows that are not blank, indexed by their line."""
        with self._opened() as file:
            for _ in range(self.layout.start):
                file.readline()
            line = self.layout.start + 1
            while text := file.read(length):
                text += self._line(file)
                frame = self._parse(self.layout.blank_non_data(text), line)
                line += text.count("\n")
                if len(frame):
                    yield frame

    def _parse(self, text: str, line: int) -> pd.DataFrame:
        layout = self.layout
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise self._options.error(
                f"line {line}: holds zero bytes, as a power cut leaves; truncate it there"
            )
        # One spare column catches cells beyond the header's, and the first line makes pandas expect it.
        names = list(range(layout.width + 1))
        # pandas would read 1,5 as 15 if told that commas group thousands, so such cells are left as text.
        as_text = layout.names if layout.notation.is_grouped else layout.timestamps
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                frame: pd.DataFrame = pd.read_csv(
                    io.BytesIO(f"{layout.separator.join(map(str, names))}\n{text}".encode()),
                    sep=r"\s+" if layout.separator == SPACES else layout.separator,
                    decimal=layout.notation.decimal or ".",
                    header=0,
                    names=names,
                    usecols=names,
                    index_col=False,
                    dtype=dict.fromkeys([*self._ids, *as_text], str),
                    keep_default_na=False,
                    na_values=[""],
                    quoting=csv.QUOTE_NONE if layout.has_free_text else csv.QUOTE_MINIMAL,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                    low_memory=False,
                )
        except (ValueError, OverflowError) as error:
            raise self._options.error(f"not valid CSV: {' '.join(str(error).split())}") from None
        frame.index += line
        extra = [number for number, cell in frame[layout.width].dropna().items() if str(cell).strip()]
        if max(layout.names) > layout.width:
            extra = extra or [line]
        if extra and not layout.has_free_text:
            raise self._options.error(
                f"line {extra[0]}: has more cells than the header has names; if its commas are decimal "
                "signs, save it with semicolons or tabs"
            )
        if len(frame) < text.count("\n"):
            self._require_closed_quotes(frame)
        # How pandas and R write NaN in a table of one column, where an empty cell would be a blank line.
        if layout.width == 1 and (empty := re.search(r'^""$', text, re.MULTILINE)):
            frame = frame.astype(object)
            frame.loc[line + text.count("\n", 0, empty.start()), 0] = "NaN"
        # LabVIEW gives a comment a row of its own. Elsewhere a row with only a label has lost its samples.
        filled = frame[list(layout.names)] if layout.has_free_text else frame
        return frame.loc[filled.notna().any(axis=1), list(layout.names)]

    def _require_closed_quotes(self, frame: pd.DataFrame) -> None:
        """A stray quote makes one cell of all the rows up to the next."""
        for _, cells in frame.select_dtypes(exclude="number").items():
            for line, cell in cells[cells.astype(str).str.contains("\n")].items():
                below = cell.split("\n")[1:]
                if any(is_number(part.strip()) for row in below for part in row.split(self.layout.separator)):
                    raise self._options.error(
                        f"line {line}: a quote opens here and takes in the rows below; close or remove it"
                    )

    def values(self, frame: pd.DataFrame, column: int) -> NDArray[Any]:
        cells = frame[column]
        if column in self._ids:
            return cells.fillna("").str.strip().to_numpy(object)
        if column in self.layout.timestamps:
            return _nanoseconds(cells.fillna("").str.strip().str.replace(",", "."))
        is_whole = cells.dtype.kind == "i" and abs(int(cells.iloc[0])) > 2**53
        return cells.to_numpy() if is_whole else _to_numbers(cells, self.layout.notation)

    def read(self, chosen: list[int], key: int | None) -> Iterator[RowBlock]:
        places = list(self.layout.names)
        wanted = [places[k] for k in (chosen if key is None else [*chosen, key])]
        footer: pd.DataFrame | None = None
        for frame in self.frames(PIECE_LENGTH):
            vectors = [self.values(frame, column) for column in wanted]
            good = np.array([_is_present(vector) for vector in vectors])
            rows = len(frame)
            if not good.all():
                # Words below the last sample are a footer. Anywhere else they are a fault.
                rows = int(good.all(axis=0).argmin())
                rest = frame.iloc[rows:]
                cells = (str(cell).strip() for cell in rest.to_numpy(object).flat if not pd.isna(cell))
                if any(is_number(cell) or is_missing_value(cell) for cell in cells):
                    raise self._cell_error(rest if footer is None else footer, wanted)
            if footer is not None and rows:
                raise self._cell_error(footer, wanted)
            if rows < len(frame) and footer is None:
                footer = frame.iloc[rows:]
            if rows:
                keys = None if key is None else vectors[-1][:rows]
                yield from interleave(
                    [vector[:rows] for vector in vectors[: len(chosen)]], keys, frame.index.to_numpy()
                )

    def _cell_error(self, frame: pd.DataFrame, wanted: list[int]) -> Exception:
        """The error for the first row, which has a cell that cannot be read."""
        column = next(k for k in wanted if not _is_present(self.values(frame[:1], k))[0])
        cell, name = frame[column].iloc[0], self.layout.names[column] or column + 1
        found = "is empty or NaN" if pd.isna(cell) else f"holds {str(cell)!r:.40}"
        need = "it needs a pulse's name or number" if column in self._ids else "it needs a finite number"
        if re.fullmatch(r"(?i)[-+]?(\u221e|inf|infinity)", str(cell).strip()):
            need = "the signal was beyond the input's range: record it with a wider one"
        elif is_number(str(cell).strip()):
            hint = decimal_hint(self.layout.notation.decimal or ",", self._options)
            need = f"if its thousands are grouped, name the decimal sign, as with {hint}"
        return self._options.error(f"line {frame.index[0]}: column '{name}' {found}; {need}")


def _is_present(vector: NDArray[Any]) -> NDArray[np.bool_]:
    present: NDArray[np.bool_] = vector != "" if vector.dtype.hasobject else np.isfinite(vector)
    return present


def _nanoseconds(cells: "pd.Series[Any]") -> NDArray[Any]:
    """Parse timestamps. A date in any form but ISO 8601 is ignored, leaving the time of day."""
    timestamps = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    since = timestamps - pd.Timestamp(0, tz="UTC")
    if timestamps.isna().all():
        since = pd.to_timedelta(cells.str.extract(r"(\d+:\d+:\d+\.?\d*)")[0], errors="coerce")
    if since.isna().any():
        return np.where(since.isna(), np.nan, 0.0)
    return since.to_numpy("timedelta64[ns]").view(np.int64)


def _to_numbers(cells: "pd.Series[Any]", notation: Notation) -> NDArray[np.float64]:
    """NaN where a cell is no number in this notation."""
    if cells.dtype.kind in "iuf":
        return cells.to_numpy(np.float64)
    text = cells.astype(str).str.strip().str.replace("\u2212", "-")
    other = "." if notation.decimal == "," else ","
    marks = "'\u00a0\u202f" + other * notation.is_grouped
    is_grouped = text.str.fullmatch(rf"[-+]?\d{{1,3}}([{marks}]\d{{3}})+([.,]\d*)?")
    text = text.mask(is_grouped, text.str.replace(f"[{marks}]", "", regex=True))
    if notation.decimal:
        text = text.str.replace(other, "?")
    else:
        text = text.mask(text.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}"), "?")
    return pd.to_numeric(text.str.replace(",", "."), errors="coerce").to_numpy(np.float64)
