"""Where a text table starts, what separates its cells, and what the lines above it say."""

import csv
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from host.readers.channels import columns_named
from host.readers.headings import SECONDS, is_unit, squeezed, stated_rate, unit_named
from host.readers.roles import names_pulses, names_time
from host.readers.sheet import NoSignalError, Request
from host.readers.text_numbers import (
    SPREADSHEET_ERROR,
    Notation,
    find_notation,
    is_lost_number,
    is_number,
    is_word,
)

MAX_HEADER_LINES = 500
SPACES = " "
_SAMPLE_LINES = 200
_HEADING_ROWS = 4
_UNIT_SETTINGS = ("verticalunits", "verticalunit", "yunitlabel", "yunit", "yunits", "units", "unit")
_NAME_SETTINGS = ("channeldata", "source")
_TEKTRONIX_COLUMNS = 6
# How a row of samples can begin with #. A spreadsheet fills a cell that is too narrow with them.
HASHED_SAMPLE = rf"{SPREADSHEET_ERROR}(?:[,;|\s]|$)|###+[,;|\t][-+]?\d"
# What may have numbers between the names and the samples, besides the rate.
_CHANNEL_SETTING = re.compile(r"(?i)gain|offset|scale|range|probe|angle|length|points|samples|[=:]$")
_ISO_STAMP = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d")

Row = list[str]


@dataclass
class Layout:
    separator: str
    # Lines before the first sample.
    start: int
    # Cells that a row may fill.
    width: int
    # By the number of the column, for each that is read.
    names: dict[int, str]
    notation: Notation
    units: dict[int, str] = field(default_factory=dict)
    # For the whole table, and for single columns.
    settings: dict[str, str] = field(default_factory=dict)
    own_settings: dict[int, dict[str, str]] = field(default_factory=dict)
    # Columns of dates and times in words.
    stamps: set[int] = field(default_factory=set)


def split(line: str, separator: str) -> Row:
    if separator == SPACES:
        return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+', line)]
    cells = [
        cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def is_remark(line: str) -> bool:
    return line.startswith(("# ", "##", "%", "//")) and not re.match(HASHED_SAMPLE, line)


def find_layout(lines: list[str], request: Request) -> Layout:
    separator = _find_separator(lines, request)
    rows = [split(line, separator) for line in lines]
    request.require_few_columns(max(map(len, rows), default=0))
    if (
        rows
        and len(rows[0]) > 4
        and squeezed(rows[0][0]) == "recordlength"
        and all(map(is_number, rows[0][3:5]))
    ):
        return _beside_settings(rows, separator, request)
    filled = [k for k, row in enumerate(rows) if row and not is_remark(lines[k])]
    sample = [rows[k] for k in filled if any(map(is_number, rows[k]))]
    sample = sample[-min(_SAMPLE_LINES, len(sample) // 2 + 1) :]
    tally = Counter(k for row in sample for k, cell in enumerate(row) if is_number(cell))
    numeric = sorted(k for k, count in tally.items() if 2 * count >= len(sample))
    start = _find_start(rows, filled, numeric, request)
    start = _with_spoilt_rows(rows, filled, start, numeric, request.wanted)
    body = [rows[k] for k in filled if k >= start]
    if 2 * sum(any(map(is_number, row)) for row in body) <= len(body):
        raise _no_table(request)
    above = [
        split(line.lstrip("#%/ "), separator) if is_remark(line) else row
        for line, row in zip(lines[:start], rows, strict=False)
    ]
    width = Counter(map(len, body)).most_common(1)[0][0]
    above = [row for row in above if row]
    is_numbered = len(body) > 2 and all(row[0] == str(k) for k, row in enumerate(body, start=1))
    header, units = _find_headings(above, numeric, width, separator, request.wanted, is_numbered)
    claimed = {name.casefold() for name in request.wanted}
    names = {k: _cell(header, k) for k in numeric}
    names |= {
        k: name
        for k, name in enumerate(header)
        if (k < width and names_pulses(name)) or name.casefold() in claimed
    }
    stamps = {
        k
        for k, name in enumerate(header)
        if names_time(name) and any(re.search(r"\d:\d", _cell(row, k)) for row in body[:_HEADING_ROWS])
    }
    if header and not header[0] and _ISO_STAMP.match(body[0][0]):
        # pandas writes no name above an index of dates.
        stamps.add(0)
    names |= {k: header[k] or "time" for k in stamps}
    if not header and (numeric[0] or len(numeric) < width) and len(body) < _SAMPLE_LINES // 10:
        raise _no_table(request)
    values = [[_cell(row, k) for row in body] for k, name in names.items() if not names_pulses(name)]
    layout = Layout(
        separator,
        start,
        len(header) or width,
        dict(sorted(names.items())),
        find_notation(values, separator, request),
        {k: unit for k in names if (unit := unit_named(_cell(units, k))) and is_word(unit)},
        _settings(above, lines[:start]),
        stamps=stamps,
    )
    _apply_settings(layout, above)
    return layout


def _cell(row: Row, column: int) -> str:
    return row[column] if column < len(row) else ""


def _no_table(request: Request) -> NoSignalError:
    return NoSignalError(
        f"{request.path}: holds no samples: no table of numbers starts in its first {MAX_HEADER_LINES} "
        "lines; save a row per sample and a column per channel"
    )


def _find_separator(lines: list[str], request: Request) -> str:
    """By the last lines, which are samples. A comma may be the decimal sign, so it is tried late."""
    texts = [line.strip(" ") for line in lines if re.search(r"\d", line) and not is_remark(line)]
    sample = texts[-min(_SAMPLE_LINES, len(texts) // 2 + 1) :]

    def mostly(found: list[bool]) -> bool:
        return 2 * sum(found) > len(found)

    for separator in ";\t|":
        if mostly([separator in line and any(map(is_number, split(line, separator))) for line in sample]):
            return separator
    if mostly([len(cells := line.split()) > 1 and all(map(is_number, cells)) for line in sample]):
        return SPACES
    if not mostly(["," in line for line in sample]):
        return SPACES if mostly([len(line.split()) > 1 for line in sample]) else ";"
    if request.stated.decimal == "." or not all(
        re.fullmatch(r"[-+]?\d+(,\d+([eE][-+]?\d+)?)?", line) for line in sample
    ):
        return ","
    # 1,5 is two counts or one decimal.
    headings = [line for line in lines if is_word(line.strip())]
    if headings and not request.stated.decimal:
        return "," if "," in headings[-1] else ";"
    is_fraction = any(re.search(r",0\d|^-0,|[eE]|^[^,]*$", line) for line in sample)
    return ";" if request.stated.decimal or is_fraction or len(request.wanted) == 1 else ","


def _find_start(rows: list[Row], filled: list[int], numeric: list[int], request: Request) -> int:
    def has_numbers(k: int) -> list[bool]:
        return [is_number(_cell(rows[k], column)) for column in numeric]

    def is_heading(k: int) -> bool:
        return 2 * sum(is_word(_cell(rows[k], column)) for column in numeric) > len(numeric)

    early = [k for k in filled if k <= MAX_HEADER_LINES]
    if numeric and numeric[0]:
        # Rows that begin with a word look like settings, so only the header divides the two.
        header = next((k for k in early if is_heading(k) and any(map(names_pulses, rows[k]))), -1)
        early = [k for k in early if k > header]
    first = next((k for k in early if numeric and all(has_numbers(k))), None)
    if first is None:
        raise _no_table(request)
    before = [k for k in early if k < first]
    # A first row with a hole in it is a fault to report, and no heading.
    while before and not is_word(_cell(rows[before[-1]], numeric[0])) and any(has_numbers(before[-1])):
        if len(rows[before[-1]]) == 1 < len(numeric) - 1 or is_heading(before[-1]):
            break
        first = before.pop()
    after = [k for k in filled if k > first]
    cells = rows[first][not rows[first][0] :]
    # pandas numbers unnamed columns from 0, and analysers are named by their angles.
    is_numbering = len(cells) > 1 and cells == [str(k) for k in range(len(cells))] and not before
    if after and is_numbering:
        is_unlike = not rows[first][0] or not all(cell.isdigit() for cell in rows[after[0]])
        if is_unlike or (len(cells) > 2 and rows[after[0]][0] not in ("1", str(len(cells)))):
            return after[0]
    is_named = len(request.wanted) > 1 and set(request.wanted) <= set(rows[first])
    return after[0] if after and is_named else first


def _with_spoilt_rows(
    rows: list[Row], filled: list[int], start: int, numeric: list[int], wanted: tuple[str, ...]
) -> int:
    """Where the samples start, if the first of them are too spoilt to have been taken for samples."""

    def is_names(row: Row) -> bool:
        is_telling = names_time(row[0]) or any(columns_named(name, row) for name in wanted)
        is_worded = all(is_word(_cell(row, k)) and not row[k][0].isdigit() for k in numeric)
        return is_worded and (is_telling or any(map(names_pulses, row)))

    def is_sample(row: Row) -> bool:
        if _CHANNEL_SETTING.search(row[0]) or stated_rate({row[0]: _cell(row, 1)}):
            return False
        cells = [_cell(row, k) for k in numeric]
        return any(map(is_number, cells)) or all(map(is_lost_number, cells)) or bool(_ISO_STAMP.match(row[0]))

    above = [k for k in filled if k < start]
    if (names := next((k for k in reversed(above) if is_names(rows[k])), None)) is not None:
        return next((k for k in above if k > names and is_sample(rows[k])), start)
    for k in reversed(above):
        if not all(is_lost_number(_cell(rows[k], column)) for column in numeric):
            break
        start = k
    return start


def _find_headings(
    above: list[Row],
    numeric: list[int],
    width: int,
    separator: str,
    wanted: tuple[str, ...],
    is_numbered: bool,
) -> tuple[Row, Row]:
    """The rows of names and of units, which are empty if the table has none."""

    def is_units(row: Row) -> bool:
        cells = [cell for k in numeric if (cell := _cell(row, k))]
        known = [cell for cell in cells if is_unit(cell) or re.fullmatch(r"[(\[].*[)\]]|\W+", cell)]
        # A and B are likelier to be channels than amperes.
        return 2 * len(known) >= len(cells) and any(len(cell) > 1 or cell in "Vs-" for cell in known)

    def is_telling(row: Row) -> bool:
        return any(map(names_pulses, row)) or (
            bool(wanted) and all(columns_named(name, row) for name in wanted)
        )

    def is_names(row: Row) -> bool:
        is_setting = any(re.search(r"[=:]", _cell(row, k)) for k in numeric[:1])
        return len(row) > numeric[-1] and not is_setting and not (width == 1 and len(row) > 1)

    if separator == SPACES:
        above = [_rejoined(row, width) for row in above]
    if is_numbered and above and len(above[-1]) == width - 1 and all(map(is_word, above[-1])):
        # R writes no name above its row numbers.
        above = [*above[:-1], ["index", *above[-1]]]
    # Names that were passed over would leave the channels to be taken by position.
    for k in reversed(range(len(above))[-_HEADING_ROWS:]):
        if is_names(above[k]) and is_telling(above[k]):
            return above[k], next(filter(is_units, above[k + 1 :]), [])
    units: Row = []
    if above and is_units(above[-1]):
        *above, units = above
    if above and is_names(above[-1]) and not (separator == SPACES and len(above[-1]) != width):
        return above[-1], units
    # A header that is too short for its rows must not pass for a title, or a decimal comma would split them.
    if above and 1 < len(above[-1]) < width and all(map(is_word, above[-1])) and separator != SPACES:
        return above[-1], units
    return ["" if is_unit(cell) else cell for cell in units], [cell * is_unit(cell) for cell in units]


def _rejoined(row: Row, width: int) -> Row:
    """Spaces divide `Channel A (mV)` as they divide the columns."""
    joined: Row = []
    for cell in row:
        if joined and len(row) > width and (cell.startswith(("(", "[")) or re.fullmatch(r"[A-H]|\d", cell)):
            joined[-1] += f" {cell}"
        else:
            joined.append(cell)
    return joined


def _settings(above: list[Row], lines: list[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    # A whole line first, as its value may hold the separator: "Sample rate: 2,5 MHz".
    for text in [*lines, *(cell for row in above for cell in row)]:
        if found := re.fullmatch(r"([^=:]{1,100})[=:]([^=:]+)", text.strip(' ",;\t')[:200]):
            settings.setdefault(found[1], found[2].strip(' ",;\t'))
    for row in above:
        for k, (key, value) in enumerate(pairwise(row)):
            unit = _cell(row, k + 2)
            is_quantity = is_number(value) and re.fullmatch(r"(?i)[kmg]?(hz|sa?/s)|[mun\xb5]?s", unit)
            if value[:1].isdigit():
                settings.setdefault(key, f"{value} {unit}" if is_quantity else value)
    # Rigol puts the step under the word Increment.
    for row, below in pairwise(above):
        if "increment" in (keys := [squeezed(cell) for cell in row]):
            settings.setdefault("Increment", _cell(below, keys.index("increment")))
    return settings


def _apply_settings(layout: Layout, above: list[Row]) -> None:
    """Names and units that are given among the settings, for each channel or for all."""
    first, *_ = layout.names
    is_timed = names_time(layout.names[first]) or layout.units.get(first) in SECONDS
    signals = [
        k for k, name in layout.names.items() if not names_time(name) and not (k == first and is_timed)
    ]
    for key, *cells in above:
        cells = [cell for cell in cells if cell]
        if squeezed(key) in _UNIT_SETTINGS:
            units = [unit_named(text) or "" for cell in cells if is_unit(text := cell.rpartition(":")[2])]
            units = units[:1] * len(signals) if len(set(units)) == 1 else units
            if len(units) == len(signals):
                layout.units = dict(zip(signals, units, strict=True)) | layout.units
        elif squeezed(key) in _NAME_SETTINGS and len(cells) == len(signals):
            own = {layout.names[k] for k in signals}
            if len(own) < len(signals) or all(squeezed(name) in ("", "value", "voltagev") for name in own):
                for k, name in zip(signals, cells, strict=True):
                    unit = re.search(r" ?\(.*\)$", layout.names[k])
                    layout.names[k] = name + (unit[0] if unit else "")


def _beside_settings(rows: list[Row], separator: str, request: Request) -> Layout:
    """Tektronix's TDS and DPO7000: three columns of settings, a time and a value, for each channel."""
    layout = Layout(separator, 0, len(rows[0]), {3: "Time (s)"}, Notation("."))
    for left in range(0, len(rows[0]) - 4, _TEKTRONIX_COLUMNS):
        settings = {_cell(row, left): _cell(row, left + 1) for row in rows[:30]}
        known = {squeezed(key): value for key, value in settings.items()}
        layout.names[left + 4] = known.get("source", "")
        layout.units[left + 4] = unit_named(known.get("verticalunits", "")) or "V"
        layout.own_settings[left + 4] = settings
    layout.notation = find_notation(
        [[_cell(row, k) for row in rows] for k in layout.names], separator, request
    )
    return layout
