"""The layout of a text table, its notation for numbers, and the named dialects: Tektronix and LabVIEW."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from host.readers.headers import normalise_name, parse_unit
from host.readers.table import ReadOptions

_NUMBER = re.compile(r"[-+\u2212]?(?:[0-9]+(?:[.,'\u00a0\u202f][0-9]+)*\.?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?")
_GROUPED = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([.,]\d{3})+")
# A spreadsheet's errors in any language: #DIV/0!, #NAME?, #WERT!, #N/A, #NV.
_SPREADSHEET_ERROR = r"#(?:[^\sa-z#,;|]+[!?]|\w/\w|NV|PUUTTUU|SAKNAS|YOK)"
_NOT_FINITE = re.compile(
    rf"(?i:[-+]?(nan|inf|infinity|\u221e|1\.#[a-z]+\d*)|n/?a|#n/a|null|none|err:\d+)|{_SPREADSHEET_ERROR}|###+"
)
# How a row of samples can begin with #: an error, or the hashes that fill a cell which is too narrow.
HASHED_SAMPLE = rf"{_SPREADSHEET_ERROR}(?:[,;|\s]|$)|###+[,;|\t][-+]?\d"
_COMMENT = re.compile(rf"^(?!{HASHED_SAMPLE})(#|%|//).*$", re.MULTILINE)
MAX_HEADER_LINES = 500
SPACES = " "
_TEKTRONIX_COLUMNS = 6

Row = list[str]
LVM_SIGNATURE = "labview measurement"
_LVM_TIME = "X_Value"
# A row of samples begins with a time, or with the separator where times are not saved.
_LVM_HEADER_LINE = re.compile(r"^[A-Za-z*].*$", re.MULTILINE)
_LVM_FIXED_KEYS = (_LVM_TIME, "Delta_X", "Y_Unit_Label")


class Notation(NamedTuple):
    # None if the first rows have neither sign or both. Either is then accepted where it is unambiguous.
    decimal: str | None
    # Whether the other sign groups thousands.
    is_grouped: bool = False


def _without_comments(text: str) -> str:
    return _COMMENT.sub("", text) if "#" in text or "%" in text or "/" in text else text


@dataclass
class TextLayout:
    """All that pandas must be told to read a table, and what its header says."""

    separator: str
    # Lines before the first sample.
    start: int
    # Cells that a row may fill.
    width: int
    # The name of each column to read, by its position.
    names: dict[int, str]
    notation: Notation
    units: dict[int, str] = field(default_factory=dict)
    # For the whole table, and for single columns.
    settings: dict[str, str] = field(default_factory=dict)
    column_settings: dict[int, dict[str, str]] = field(default_factory=dict)
    # Columns of timestamps in text.
    timestamps: set[int] = field(default_factory=set)
    # Empties the lines that hold no samples. They stay in place, so that line numbers hold.
    blank_non_data: Callable[[str], str] = _without_comments
    # Whether rows may end in free text, with unescaped quotes and separators.
    has_free_text: bool = False


def cell_at(row: Row, column: int) -> str:
    return row[column] if column < len(row) else ""


def is_number(cell: str) -> bool:
    return len(cell) < 100 and bool(_NUMBER.fullmatch(cell))


def is_word(cell: str) -> bool:
    """Text that is neither a number nor a placeholder for one."""
    return bool(cell) and not is_number(cell) and not is_missing_value(cell)


def is_missing_value(cell: str) -> bool:
    """A placeholder such as NaN, inf or #DIV/0!."""
    return len(cell) < 100 and bool(_NOT_FINITE.fullmatch(cell))


def find_notation(columns: list[list[str]], separator: str, options: ReadOptions) -> Notation:
    if options.sidecar.decimal:
        return Notation(options.sidecar.decimal, True)
    marked = [
        [cell for cell in cells if ("," in cell or "." in cell) and is_number(cell)] for cells in columns
    ]
    every = [cell for cells in marked for cell in cells]
    if not every:
        return Notation("." if separator == "," else None)
    if both := next((cell for cell in every if "," in cell and "." in cell), None):
        return Notation(max(".,", key=both.rfind), True)
    if signs := {"," if "," in cell else "." for cell in every if not _GROUPED.fullmatch(cell)}:
        return Notation(signs.pop() if len(signs) == 1 else None)
    # Every mark has three digits after it. 998 beside 1,002 is a count at least as likely as a decimal.
    sign = "," if "," in every[0] else "."
    has_whole = any(
        own and any(re.fullmatch(r"-?\d{1,3}", cell) for cell in cells)
        for own, cells in zip(marked, columns, strict=True)
    )
    if has_whole or (separator, sign) in ((",", ","), (";", ".")) or every[0].count(sign) > 1:
        raise options.error(
            f"{every[0]!r} may be a decimal or have its thousands grouped; if grouped, give "
            f"{decimal_hint('.' if sign == ',' else ',', options)}, and if not, {decimal_hint(sign, options)}"
        )
    return Notation(sign)


def decimal_hint(sign: str, options: ReadOptions) -> str:
    return options.hint("--layout", "decimal-point" if sign == "." else "decimal-comma", decimal=sign)


def tektronix_layout(rows: list[Row], separator: str, options: ReadOptions) -> TextLayout | None:
    """Tektronix's TDS and DPO7000: three columns of settings, a time and a value, for each channel."""
    first = rows[0] if rows else []
    if len(first) < 5 or normalise_name(first[0]) != "recordlength" or not all(map(is_number, first[3:5])):
        return None
    layout = TextLayout(separator, 0, len(first), {3: "Time (s)"}, Notation("."))
    for left in range(0, len(first) - 4, _TEKTRONIX_COLUMNS):
        settings = {cell_at(row, left): cell_at(row, left + 1) for row in rows[:30]}
        known = {normalise_name(key): value for key, value in settings.items()}
        layout.names[left + 4] = known.get("source", "")
        layout.units[left + 4] = parse_unit(known.get("verticalunits", "")) or "V"
        layout.column_settings[left + 4] = settings
    layout.notation = find_notation(
        [[cell_at(row, k) for row in rows] for k in layout.names], separator, options
    )
    return layout


def lvm_layout(lines: list[str], options: ReadOptions) -> TextLayout:
    """LabVIEW's measurement files: a table under two headers, of which each segment repeats the second."""
    separator = "," if any(re.match(r"(?i)separator.comma", line) for line in lines[:20]) else "\t"
    rows = [[cell.strip() for cell in line.split(separator)] for line in lines]
    start = next((k + 1 for k, row in enumerate(rows[:MAX_HEADER_LINES]) if row[0] == _LVM_TIME), 0)
    if not start:
        raise options.error(f"has no row of names that starts with {_LVM_TIME}; it is truncated, or not LVM")
    header, headings = {row[0]: row for row in rows[:start]}, rows[start - 1]
    options.require_few_columns(len(headings))
    if header.get("X_Dimension", [])[1:2] == ["Frequency"]:
        raise options.no_signal("holds a spectrum against Frequency; save the signal in time")
    body = [row for row in rows[start:] if not row[0][:1].isalpha() and not row[0].startswith("*")]
    cells = {k: [row[k] for row in body if k < len(row) and is_number(row[k])] for k in range(len(headings))}
    used = [
        k
        for k, name in enumerate(headings)
        if cells[k] and name != "Comment" and (name != _LVM_TIME or not k)
    ]
    if not any(used):
        raise options.no_signal("holds no samples below its header; record it again")
    numbers = "".join(cell for k in used for cell in cells[k])
    declares_comma = header.get("Decimal_Separator", [])[1:2] == [","] and "." not in numbers
    notation = Notation(options.sidecar.decimal or ("," if "," in numbers or declares_comma else "."))
    layout = TextLayout(
        separator, start, len(headings), {k: headings[k] for k in used}, notation, has_free_text=True
    )
    for k in filter(None, used):
        own = {key: row[k] for key, row in header.items() if k < len(row) and row[k]}
        # LabVIEW fills in a step of 1 for data that came with no timing.
        if not re.fullmatch(r"1([.,]0*)?(E\+0+)?", step := own.get("Delta_X", "1")):
            layout.column_settings[k] = {"Delta_X": step}
        if unit := parse_unit(own.get("Y_Unit_Label", "")):
            layout.units[k] = unit

    def blank_if_header(found: re.Match[str]) -> str:
        row = [cell.strip() for cell in found[0].split(separator)]
        if is_missing_value(row[0]):
            return found[0]
        first = header.get(row[0], row)
        if row[0] in _LVM_FIXED_KEYS and list(filter(None, row)) != list(filter(None, first)):
            raise options.error(f"its segments differ in {row[0]}; save each setting to a file of its own")
        return ""

    layout.blank_non_data = lambda text: _LVM_HEADER_LINE.sub(blank_if_header, text)
    return layout
