"""A small table with named columns, as people type it and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from edge.contracts.documents import read_text
from edge.contracts.errors import PolarpulseError

_MOST_TITLE_LINES = 20
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([.,])\d{3})(?:\1\d{3})*")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_QUOTE_IT = "put a number with a comma in quotes"


class NamedRow(NamedTuple):
    line: int
    # By heading, in lower case with `_` for any spaces and punctuation. A cell that is absent is empty.
    cells: dict[str, str]


class Spreadsheet:
    def __init__(self, path: Path, required: Collection[str]) -> None:
        self.path, text = path, read_text(path).replace("\r", "\n")
        if text.startswith("PK\x03\x04"):
            raise PolarpulseError(f"{path}: is a workbook, not text; save it as CSV")
        try:
            self.separator, self.names, self.rows = self._parse(text, required)
        except csv.Error as error:
            raise PolarpulseError(f"{path}: not a CSV table ({error})") from None

    def _parse(self, text: str, required: Collection[str]) -> tuple[str, list[str], list[NamedRow]]:
        for separator in ",;\t":
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            for _, cells in zip(range(_MOST_TITLE_LINES), reader, strict=False):
                names = [re.sub(r"\W+", "_", each.lower()).strip("_") for each in cells]
                if {*required} <= {*names}:
                    self._in_percent = {name for name, each in zip(names, cells, strict=True) if "%" in each}
                    if twice := [name for name in names if name and names.count(name) > 1]:
                        raise PolarpulseError(f"{self.path}: has two columns called '{twice[0]}'; keep one")
                    rows = [self._row(reader.line_num, names, cells) for cells in reader]
                    return separator, names, [row for row in rows if row]
        raise PolarpulseError(f"{self.path}: needs a first line that names the columns {', '.join(required)}")

    def _row(self, line: int, names: list[str], cells: list[str]) -> NamedRow | None:
        cells = [" ".join(cell.split()) for cell in cells]
        if not any(cells) or cells[0].startswith("#"):
            return None
        is_named = [at == 0 or (at < len(names) and names[at]) for at in range(len(cells))]
        if any(_NUMBER.match(cell) for cell, named in zip(cells, is_named, strict=True) if not named):
            raise self.error(line, f"has more cells than there are headings; {_QUOTE_IT}")
        return NamedRow(line, dict(zip(names, [*cells, *[""] * len(names)], strict=False)))

    def error(self, line: int, cause: str) -> PolarpulseError:
        return PolarpulseError(f"{self.path}: line {line}: {cause}")

    def number(self, row: NamedRow, name: str, is_whole: bool = False) -> float:
        """With a decimal point or comma, and perhaps grouped thousands or a percent sign."""
        cell = row.cells[name]
        digits = re.sub(r"(?<=\d)[ '\u2019](?=\d{3}\b)", "", cell.removesuffix("%").rstrip())
        if "." in digits and "," in digits:
            decimal = max(".,", key=digits.rfind)
        elif grouped := _GROUPED.fullmatch(digits):
            mark = grouped[1]
            is_decimal = not is_whole and digits.count(mark) == 1 and self._is_decimal(mark, row, name)
            decimal = mark if is_decimal else {".": ",", ",": "."}[mark]
        else:
            decimal = "," if "," in digits else "."
        whole, point, fraction = digits.partition(decimal)
        if _GROUPED.fullmatch(whole):
            whole = re.sub("[.,]", "", whole)
        if not _NUMBER.fullmatch(digits := f"{whole}{'.' * bool(point)}{fraction}") or len(digits) > 30:
            raise self.error(row.line, f"{name} should be a number, found {cell!r:.40}")
        return float(digits) / (100 if self.is_percent(row, name) else 1)

    def is_percent(self, row: NamedRow, name: str) -> bool:
        return row.cells[name].endswith("%") or name in self._in_percent

    def require_no_spill(self, row: NamedRow, name: str, used: Collection[str]) -> None:
        """An unquoted comma splits a number, which a column of notes beside it would hide."""
        following = [*self.names, ""][self.names.index(name) + 1]
        is_for_notes = self.separator == "," and following in self._text_columns and following not in used
        if is_for_notes and row.cells[name].isdigit() and (rest := row.cells[following]).isdigit():
            raise self.error(row.line, f"{name} may be {row.cells[name]},{rest}; if so, {_QUOTE_IT}")

    @cached_property
    def _text_columns(self) -> set[str]:
        return {name for row in self.rows for name, cell in row.cells.items() if not _NUMBER.match(cell)}

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """Those of the numbers that are not ambiguous."""
        cells = (cell.rstrip("% ") for each in self.rows for cell in each.cells.values())
        found = (re.fullmatch(r"[\d.,]*([.,])\d+", cell) for cell in cells if not _GROUPED.fullmatch(cell))
        return {each[1] for each in found if each and each[0].count(each[1]) == 1}

    def _is_decimal(self, mark: str, row: NamedRow, name: str) -> bool:
        """Of a mark with three digits after it. The table's other numbers may say, or else its separator."""
        if len(self._decimal_marks) == 1:
            return mark in self._decimal_marks
        if self.separator == ",":
            return mark == "."
        raise self.error(
            row.line,
            f"{row.cells[name]!r} may be a decimal or have its thousands grouped; write it without grouping, "
            "or with another number of decimals",
        )
