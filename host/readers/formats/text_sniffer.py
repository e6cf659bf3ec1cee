"""Sniffing the dialect of a delimited text table: its separator, first sample, names, units and settings.

`csv.Sniffer` and pandas cannot do this: they know of no preamble, units row or decimal comma.
"""

import csv
import re
from collections import Counter
from itertools import pairwise
from typing import TypeVar

from host.readers.columns import is_id_name, is_time_name
from host.readers.formats.text_dialects import (
    HASHED_SAMPLE,
    MAX_HEADER_LINES,
    SPACES,
    Row,
    TextLayout,
    cell_at,
    find_notation,
    is_missing_value,
    is_number,
    is_word,
    tektronix_layout,
)
from host.readers.headers import (
    SECONDS,
    columns_named,
    has_columns,
    is_unit,
    normalise_name,
    parse_unit,
    rate_from_settings,
)
from host.readers.table import NoSignalError, ReadOptions

_T = TypeVar("_T")
_SAMPLE_LINES = 200
_HEADING_ROWS = 4
_UNIT_SETTINGS = ("verticalunits", "verticalunit", "yunitlabel", "yunit", "yunits", "units", "unit")
_NAME_SETTINGS = ("channeldata", "source")
# Settings, other than the rate, whose rows of numbers may stand between the names and the samples.
_CHANNEL_SETTING = re.compile(r"(?i)gain|offset|scale|range|probe|angle|length|points|samples|[=:]$")
_ISO_STAMP = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d")

_CLOCK = re.compile(r"\d:\d\d:\d\d[.,]\d")

_TIMED = re.compile(r"[-+]?\d[-+\d.,eE]* ?[^\W\d]{1,4}")


def _split(line: str, separator: str) -> Row:
    if separator == SPACES:
        return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+', line)]
    reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader, [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_comment(line: str) -> bool:
    return line.startswith(("# ", "##", "%", "//")) and not re.match(HASHED_SAMPLE, line)


def find_layout(lines: list[str], options: ReadOptions) -> TextLayout:
    separator = _find_separator(lines, options)
    rows = [_split(line, separator) for line in lines]
    options.require_few_columns(max(map(len, rows), default=0))
    return tektronix_layout(rows, separator, options) or _generic_layout(lines, rows, separator, options)


def _generic_layout(lines: list[str], rows: list[Row], separator: str, options: ReadOptions) -> TextLayout:
    filled = {k: row for k, row in enumerate(rows) if row and not _is_comment(lines[k])}
    sample = _last_half([row for row in filled.values() if any(map(is_number, row))])
    counts = Counter(k for row in sample for k, cell in enumerate(row) if is_number(cell))
    numeric = sorted(k for k, count in counts.items() if 2 * count >= len(sample))
    start = _include_damaged_rows(filled, _find_start(filled, numeric, options), numeric, options.wanted)
    body = [row for k, row in filled.items() if k >= start]
    if not _mostly([any(map(is_number, row)) for row in body]):
        raise _no_table(options)
    width = Counter(map(len, body)).most_common(1)[0][0]
    # A header may be commented out, as NumPy's is.
    uncommented = (line.lstrip("#%/ ") if _is_comment(line) else line for line in lines[:start])
    above = [row for line in uncommented if (row := _split(line, separator))]
    header, units = _find_headings(above, body, numeric, width, separator, options.wanted)
    if not header and (numeric[0] or len(numeric) < width) and len(body) < _SAMPLE_LINES // 10:
        raise _no_table(options)
    timestamps = _timestamp_columns(header, body)
    channels = {name.casefold() for name in options.wanted}
    named = [
        k for k, name in enumerate(header) if (k < width and is_id_name(name)) or name.casefold() in channels
    ]
    # Skipped as text, times such as `0.5 ms` would let a wrong rate through.
    named += [
        k for k, name in enumerate(header) if is_time_name(name) and _TIMED.fullmatch(cell_at(body[0], k))
    ]
    names = {k: cell_at(header, k) for k in [*numeric, *named]}
    names |= {k: header[k] if is_time_name(header[k]) else "time" for k in timestamps}
    values = [[cell_at(row, k) for row in body] for k, name in names.items() if not is_id_name(name)]
    notation = find_notation(values, separator, options)
    layout = TextLayout(
        separator, start, len(header) or width, dict(sorted(names.items())), notation, timestamps=timestamps
    )
    layout.units = {k: unit for k in names if (unit := parse_unit(cell_at(units, k))) and is_word(unit)}
    layout.settings = _settings(above, lines[:start])
    _apply_settings(layout, above)
    return layout


def _last_half(rows: list[_T]) -> list[_T]:
    """Whatever the header holds, the last of the lines are samples."""
    return rows[-min(_SAMPLE_LINES, len(rows) // 2 + 1) :]


def _mostly(flags: list[bool]) -> bool:
    return 2 * sum(flags) > len(flags)


def _timestamp_columns(header: Row, body: list[Row]) -> set[int]:
    timed = (k for k, name in enumerate(header) if is_time_name(name))
    found = {k for k in timed if any(re.search(r"\d:\d", cell_at(row, k)) for row in body[:_HEADING_ROWS])}
    if not any(map(is_time_name, header)):
        # Under any other heading, a clock that runs in fractions of a second still times the samples.
        clocks = ({cell_at(row, k) for row in body} for k in range(len(header)))
        running = (len(cells) > 1 and _mostly([bool(_CLOCK.search(c)) for c in cells]) for cells in clocks)
        found = {k for k, is_running in enumerate(running) if is_running}
    # pandas writes no name above an index of dates.
    return found | {0} if header[:1] == [""] and _ISO_STAMP.match(body[0][0]) else found


def _no_table(options: ReadOptions) -> NoSignalError:
    return options.no_signal(
        f"holds no samples: no table of numbers starts in its first {MAX_HEADER_LINES} lines; "
        "save a row per sample and a column per channel"
    )


def _find_separator(lines: list[str], options: ReadOptions) -> str:
    """A comma may be the decimal sign, so it is tried last."""
    with_digits = [line.strip(" ") for line in lines if re.search(r"\d", line) and not _is_comment(line)]
    sample = _last_half(with_digits)
    for separator in ";\t|":
        if _mostly([separator in line and any(map(is_number, _split(line, separator))) for line in sample]):
            return separator
    if _mostly([len(cells := line.split()) > 1 and all(map(is_number, cells)) for line in sample]):
        return SPACES
    if not _mostly(["," in line for line in sample]):
        return SPACES if _mostly([len(line.split()) > 1 for line in sample]) else ";"
    may_be_one_column = all(re.fullmatch(r"[-+]?\d+(,\d+([eE][-+]?\d+)?)?", line) for line in sample)
    if options.sidecar.decimal == "." or not may_be_one_column:
        return ","
    # 1,5 is two counts or one decimal.
    headings = [line for line in lines if is_word(line.strip())]
    if headings and not options.sidecar.decimal:
        return "," if "," in headings[-1] else ";"
    is_fraction = any(re.search(r",0\d|^-0,|[eE]|^[^,]*$", line) for line in sample)
    return ";" if options.sidecar.decimal or is_fraction or len(options.wanted) == 1 else ","


def _find_start(rows: dict[int, Row], numeric: list[int], options: ReadOptions) -> int:
    """The line of the first sample. `rows` has neither blank lines nor comments."""

    def has_numbers(k: int) -> list[bool]:
        return [is_number(cell_at(rows[k], column)) for column in numeric]

    def is_heading(k: int) -> bool:
        return _mostly([is_word(cell_at(rows[k], column)) for column in numeric])

    early = [k for k in rows if k <= MAX_HEADER_LINES]
    if numeric and numeric[0]:
        # Rows that begin with a word look like settings, so only the header divides the two.
        header = next((k for k in early if is_heading(k) and any(map(is_id_name, rows[k]))), -1)
        early = [k for k in early if k > header]
    first = next((k for k in early if numeric and all(has_numbers(k))), None)
    if first is None:
        raise _no_table(options)
    before = [k for k in early if k < first]
    # A first row with a missing value is a fault to report, not a heading.
    while before and not is_word(cell_at(rows[before[-1]], numeric[0])) and any(has_numbers(before[-1])):
        if len(rows[before[-1]]) == 1 < len(numeric) - 1 or is_heading(before[-1]):
            break
        first = before.pop()
    after = [k for k in rows if k > first]
    cells = rows[first][not rows[first][0] :]
    # pandas numbers unnamed columns from 0, and analysers are named by their angles.
    is_numbering = len(cells) > 1 and cells == [str(k) for k in range(len(cells))] and not before
    if after and is_numbering:
        is_unlike = not rows[first][0] or not all(cell.isdigit() for cell in rows[after[0]])
        if is_unlike or (len(cells) > 2 and rows[after[0]][0] not in ("1", str(len(cells)))):
            return after[0]
    is_named = len(options.wanted) > 1 and set(options.wanted) <= set(rows[first])
    return after[0] if after and is_named else first


def _include_damaged_rows(
    rows: dict[int, Row], start: int, numeric: list[int], wanted: tuple[str, ...]
) -> int:
    """Move the start up over damaged rows of samples, so that they are reported rather than skipped."""

    def is_names(row: Row) -> bool:
        has_known_name = is_time_name(row[0]) or any(columns_named(name, row) for name in wanted)
        is_text = all(is_word(cell_at(row, k)) and not row[k][0].isdigit() for k in numeric)
        return is_text and (has_known_name or any(map(is_id_name, row)))

    def is_sample(row: Row) -> bool:
        if _CHANNEL_SETTING.search(row[0]) or rate_from_settings({row[0]: cell_at(row, 1)}):
            return False
        cells = [cell_at(row, k) for k in numeric]
        has_values = any(map(is_number, cells)) or all(map(is_missing_value, cells))
        return has_values or bool(_ISO_STAMP.match(row[0]))

    above = [k for k in rows if k < start]
    if (names := next((k for k in reversed(above) if is_names(rows[k])), None)) is not None:
        return next((k for k in above if k > names and is_sample(rows[k])), start)
    for k in reversed(above):
        if not all(is_missing_value(cell_at(rows[k], column)) for column in numeric):
            break
        start = k
    return start


def _find_headings(
    above: list[Row], body: list[Row], numeric: list[int], width: int, separator: str, wanted: tuple[str, ...]
) -> tuple[Row, Row]:
    """The rows of names and of units, which are empty if the table has none."""

    def is_units(row: Row) -> bool:
        cells = [cell for k in numeric if (cell := cell_at(row, k))]
        known = [cell for cell in cells if is_unit(cell) or re.fullmatch(r"[(\[].*[)\]]|\W+", cell)]
        # A and B are likelier to be channels than amperes.
        return 2 * len(known) >= len(cells) and any(len(cell) > 1 or cell in "Vs-" for cell in known)

    def is_names(row: Row) -> bool:
        is_setting = any(re.search(r"[=:]", cell_at(row, k)) for k in numeric[:1])
        return len(row) > numeric[-1] and not is_setting and not (width == 1 and len(row) > 1)

    if separator == SPACES:
        above = [_rejoin_names(row, width) for row in above]
    is_numbered = len(body) > 2 and all(row[0] == str(k) for k, row in enumerate(body, start=1))
    if is_numbered and above and len(above[-1]) == width - 1 and all(map(is_word, above[-1])):
        # R writes no name above its row numbers.
        above = [*above[:-1], ["index", *above[-1]]]
    # If a row of known names were skipped, the channels would be matched by position instead.
    for k in reversed(range(len(above))[-_HEADING_ROWS:]):
        if is_names(above[k]) and (any(map(is_id_name, above[k])) or has_columns(wanted, above[k])):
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


def _rejoin_names(row: Row, width: int) -> Row:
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
            unit = cell_at(row, k + 2)
            is_quantity = is_number(value) and re.fullmatch(r"(?i)[kmg]?(hz|sa?/s)|[mun\xb5]?s", unit)
            if value[:1].isdigit():
                settings.setdefault(key, f"{value} {unit}" if is_quantity else value)
    # Rigol puts the step under the word Increment.
    for row, below in pairwise(above):
        if "increment" in (keys := [normalise_name(cell) for cell in row]):
            settings.setdefault("Increment", cell_at(below, keys.index("increment")))
    return settings


def _apply_settings(layout: TextLayout, above: list[Row]) -> None:
    """Names and units that are given among the settings, for each channel or for all."""
    first, *_ = layout.names
    time = first if layout.units.get(first) in SECONDS else None
    signals = [k for k, name in layout.names.items() if not is_time_name(name) and k != time]
    for key, *cells in above:
        cells = [cell for cell in cells if cell]
        if normalise_name(key) in _UNIT_SETTINGS:
            units = [parse_unit(text) or "" for cell in cells if is_unit(text := cell.rpartition(":")[2])]
            units = units[:1] * len(signals) if len(set(units)) == 1 else units
            if len(units) == len(signals):
                layout.units = dict(zip(signals, units, strict=True)) | layout.units
        elif normalise_name(key) in _NAME_SETTINGS and len(cells) == len(signals):
            own = {layout.names[k] for k in signals}
            are_generic = all(normalise_name(name) in ("", "value", "voltagev") for name in own)
            if are_generic or len(own) < len(signals):
                for k, name in zip(signals, cells, strict=True):
                    unit = re.search(r" ?\(.*\)$", layout.names[k])
                    layout.names[k] = name + (unit[0] if unit else "")
