"""LabVIEW's measurement files: a text table under two headers, the second of which may be repeated."""

import re
from collections.abc import Callable

from host.readers.headings import unit_named
from host.readers.sheet import NoSignalError, Request
from host.readers.text_layout import MAX_HEADER_LINES, Layout
from host.readers.text_numbers import Notation, is_lost_number, is_number

SIGNATURE = "labview measurement"
_TIME = "X_Value"
# A row of samples begins with a time, or with the separator where times are not saved.
_HEADER_LINE = re.compile(r"^[A-Za-z*].*$", re.MULTILINE)
_MUST_NOT_CHANGE = (_TIME, "Delta_X", "Y_Unit_Label")


def lvm_layout(lines: list[str], request: Request) -> tuple[Layout, Callable[[str], str]]:
    """The layout, and what blanks the headers of later segments after checking that they agree with it."""
    separator = "," if any(re.match(r"(?i)separator.comma", line) for line in lines[:20]) else "\t"
    rows = [[cell.strip() for cell in line.split(separator)] for line in lines]
    start = next((k + 1 for k, row in enumerate(rows[:MAX_HEADER_LINES]) if row[0] == _TIME), 0)
    if not start:
        raise request.refusal(f"has no row of names that starts with {_TIME}; it is truncated, or not LVM")
    header, headings = {row[0]: row for row in rows[:start]}, rows[start - 1]
    request.require_few_columns(len(headings))
    if (dimension := header.get("X_Dimension", ["", ""])[1:2]) == ["Frequency"]:
        raise NoSignalError(
            f"{request.path}: holds a spectrum against {dimension[0]}; save the signal in time"
        )
    body = [row for row in rows[start:] if not row[0][:1].isalpha() and not row[0].startswith("*")]
    cells = {k: [row[k] for row in body if k < len(row) and is_number(row[k])] for k in range(len(headings))}
    used = [
        k for k, name in enumerate(headings) if cells[k] and name != "Comment" and (name != _TIME or not k)
    ]
    if not any(used):
        raise NoSignalError(f"{request.path}: holds no samples below its header; record it again")
    has_commas = any("," in cell for k in used for cell in cells[k])
    stated = request.stated.decimal or ("," if has_commas else None)
    declared = header.get("Decimal_Separator", [])[1:2] == [","] and not any(
        "." in cell for k in used for cell in cells[k]
    )
    layout = Layout(
        separator,
        start,
        len(headings),
        {k: headings[k] for k in used},
        Notation(stated or ("," if declared else ".")),
    )
    for k in filter(None, used):
        own = {key: row[k] for key, row in header.items() if k < len(row) and row[k]}
        # LabVIEW fills in a step of 1 for data that came with no timing.
        if not re.fullmatch(r"1([.,]0*)?(E\+0+)?", step := own.get("Delta_X", "1")):
            layout.own_settings[k] = {"Delta_X": step}
        if unit := unit_named(own.get("Y_Unit_Label", "")):
            layout.units[k] = unit

    def blanked(found: re.Match[str]) -> str:
        row = [cell.strip() for cell in found[0].split(separator)]
        if is_lost_number(row[0]):
            return found[0]
        first = header.get(row[0], row)
        if row[0] in _MUST_NOT_CHANGE and list(filter(None, row)) != list(filter(None, first)):
            raise request.refusal(f"its segments differ in {row[0]}; save each setting to a file of its own")
        return ""

    return layout, lambda text: _HEADER_LINE.sub(blanked, text)
