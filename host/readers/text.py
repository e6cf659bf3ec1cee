"""Text tables, read by pandas a piece at a time once their layout is known."""

import csv
import io
import json
import re
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any, TextIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from host.readers import lvm
from host.readers.headings import stated_rate
from host.readers.roles import names_pulses
from host.readers.sheet import OPENING_ROWS, Column, NoSignalError, Request, Rows, Sheet, interleave
from host.readers.text_layout import HASHED_SAMPLE, MAX_HEADER_LINES, SPACES, Layout, find_layout
from host.readers.text_numbers import LAYOUT_WORDS, is_lost_number, is_number, to_numbers

MAX_LINE_LENGTH = 100_000
PIECE_LENGTH = 4 << 20
_OPENING_LENGTH = 1 << 18
_LAYOUT_LINES = MAX_HEADER_LINES + 300
_REMARK = re.compile(rf"^(?!{HASHED_SAMPLE})(#|%|//).*$", re.MULTILINE)


def open_sheet(request: Request, stack: ExitStack) -> Sheet:
    table = _Table(request)
    layout, columns = table.layout, []
    with closing(table.frames(_OPENING_LENGTH)) as frames:
        opening = next(frames, None)
    if opening is None:
        raise NoSignalError(f"{request.path}: holds no samples below its header; export it again")
    opening = opening[:OPENING_ROWS]
    for k, name in layout.names.items():
        values = table.values(opening, k)
        # What is no number is reported with its line, once it is read.
        values = (
            values if values.dtype.hasobject or not np.isfinite(values).any() else values[np.isfinite(values)]
        )
        rate = stated_rate(layout.own_settings.get(k, layout.settings))
        columns.append(Column(name, values, "ns" if k in layout.stamps else layout.units.get(k), rate=rate))
    return Sheet(table.format, columns, None, table.read, "text")


class _Table:
    def __init__(self, request: Request) -> None:
        self._request = request
        with request.path.open("rb") as file:
            start = file.read(len(lvm.SIGNATURE))
        self._encoding: str = json.detect_encoding(start)
        if start.lower() == lvm.SIGNATURE.encode():
            # LabVIEW writes the code page of Windows.
            self._encoding = "cp1252"
        with self._opened() as file:
            lines = [line.rstrip("\n") for line in islice(iter(lambda: self._line(file), ""), _LAYOUT_LINES)]
        if any("\0" in line for line in lines):
            raise request.refusal("not a text table, whatever its name; export it as CSV")
        self._tidy: Callable[[str], str] = _without_remarks
        self.layout: Layout
        if lines and lines[0].lower().startswith(lvm.SIGNATURE):
            self.format = "LVM"
            self.layout, self._tidy = lvm.lvm_layout(lines, request)
        else:
            try:
                self.format, self.layout = "text", find_layout(lines, request)
            except csv.Error as error:
                raise request.refusal(f"not valid CSV: {error}") from None
        self._ids = [k for k, name in self.layout.names.items() if names_pulses(name)]

    def _opened(self) -> TextIO:
        return self._request.path.open(encoding=self._encoding, errors="replace")

    def _line(self, file: TextIO) -> str:
        line = file.readline(MAX_LINE_LENGTH + 1)
        if len(line) > MAX_LINE_LENGTH:
            raise self._request.refusal(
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
                frame = self._parse(self._tidy(text), line)
                line += text.count("\n")
                if len(frame):
                    yield frame

    def _parse(self, text: str, line: int) -> pd.DataFrame:
        layout = self.layout
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise self._request.refusal(
                f"line {line}: holds zero bytes, as a power cut leaves; cut it off there"
            )
        # One spare column catches cells beyond the header's, and the first line makes pandas expect it.
        names = list(range(layout.width + 1))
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
                    dtype=dict.fromkeys([*self._ids, *self._as_text()], str),
                    keep_default_na=False,
                    na_values=[""],
                    quoting=csv.QUOTE_NONE if self.format == "LVM" else csv.QUOTE_MINIMAL,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                    low_memory=False,
                )
        except (ValueError, OverflowError) as error:
            raise self._request.refusal(f"not valid CSV: {' '.join(str(error).split())}") from None
        frame.index += line
        extra = [number for number, cell in frame[layout.width].dropna().items() if str(cell).strip()]
        if max(layout.names) > layout.width:
            extra = extra or [line]
        if extra and self.format != "LVM":
            raise self._request.refusal(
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
        filled = frame[list(layout.names)] if self.format == "LVM" else frame
        return frame.loc[filled.notna().any(axis=1), list(layout.names)]

    def _require_closed_quotes(self, frame: pd.DataFrame) -> None:
        """A stray quote makes one cell of all the rows up to the next."""
        for _, cells in frame.select_dtypes(exclude="number").items():
            for line, cell in cells[cells.astype(str).str.contains("\n")].items():
                below = cell.split("\n")[1:]
                if any(is_number(part.strip()) for row in below for part in row.split(self.layout.separator)):
                    raise self._request.refusal(
                        f"line {line}: a quote opens here and takes in the rows below; close or remove it"
                    )

    def _as_text(self) -> list[int]:
        """pandas would read 1,5 as 15 if told that commas group thousands, so such cells are left as text."""
        notation = self.layout.notation
        return list(self.layout.names) if notation.is_grouped else list(self.layout.stamps)

    def values(self, frame: pd.DataFrame, column: int) -> NDArray[Any]:
        cells = frame[column]
        if column in self._ids:
            return cells.fillna("").str.strip().to_numpy(object)
        if column in self.layout.stamps:
            return _nanoseconds(cells.fillna("").str.strip().str.replace(",", "."))
        is_whole = cells.dtype.kind == "i" and abs(int(cells.iloc[0])) > 2**53
        return cells.to_numpy() if is_whole else to_numbers(cells, self.layout.notation)

    def read(self, chosen: list[int], key: int | None) -> Iterator[Rows]:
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
                if any(is_number(cell) or is_lost_number(cell) for cell in cells):
                    raise self._fault(rest if footer is None else footer, wanted)
            if footer is not None and rows:
                raise self._fault(footer, wanted)
            if rows < len(frame) and footer is None:
                footer = frame.iloc[rows:]
            if rows:
                keys = None if key is None else vectors[-1][:rows]
                yield from interleave(
                    [vector[:rows] for vector in vectors[: len(chosen)]], keys, frame.index.to_numpy()
                )

    def _fault(self, frame: pd.DataFrame, wanted: list[int]) -> Exception:
        """About the first row."""
        column = next(k for k in wanted if not _is_present(self.values(frame[:1], k))[0])
        cell, name = frame[column].iloc[0], self.layout.names[column] or column + 1
        found = "is empty or NaN" if pd.isna(cell) else f"holds {str(cell)!r:.40}"
        need = "it needs a pulse's name or number" if column in self._ids else "it needs a finite number"
        if re.fullmatch(r"(?i)[-+]?(\u221e|inf|infinity)", str(cell).strip()):
            need = "the signal was beyond the input's range: record it with a wider one"
        elif is_number(str(cell).strip()):
            sign = self.layout.notation.decimal or ","
            settle = self._request.settle("--layout", LAYOUT_WORDS[sign], decimal=sign)
            need = f"if its thousands are grouped, name the decimal sign, as with {settle}"
        return self._request.refusal(f"line {frame.index[0]}: column '{name}' {found}; {need}")


def _without_remarks(text: str) -> str:
    return _REMARK.sub("", text) if "#" in text or "%" in text or "/" in text else text


def _is_present(vector: NDArray[Any]) -> NDArray[np.bool_]:
    present: NDArray[np.bool_] = vector != "" if vector.dtype.hasobject else np.isfinite(vector)
    return present


def _nanoseconds(cells: "pd.Series[Any]") -> NDArray[Any]:
    """Of times of day, with or without a date before them, which is ISO 8601 or is passed over."""
    stamps = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    since = stamps - pd.Timestamp(0, tz="UTC")
    if stamps.isna().all():
        since = pd.to_timedelta(cells.str.extract(r"(\d+:\d+:\d+\.?\d*)")[0], errors="coerce")
    if since.isna().any():
        return np.where(since.isna(), np.nan, 0.0)
    return since.to_numpy("timedelta64[ns]").view(np.int64)
