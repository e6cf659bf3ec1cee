"""Numbers as people write them, with either decimal sign."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from host.readers.sheet import Request

_NUMBER = re.compile(r"[-+\u2212]?(?:[0-9]+(?:[.,'\u00a0\u202f][0-9]+)*\.?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?")
_GROUPED = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([.,]\d{3})+")
# A spreadsheet's errors in any language: #DIV/0!, #NAME?, #WERT!, #N/A, #NV.
SPREADSHEET_ERROR = r"#(?:[^\sa-z#,;|]+[!?]|\w/\w|NV|PUUTTUU|SAKNAS|YOK)"
_NOT_FINITE = re.compile(
    rf"(?i:[-+]?(nan|inf|infinity|\u221e|1\.#[a-z]+\d*)|n/?a|#n/a|null|none|err:\d+)|{SPREADSHEET_ERROR}|###+"
)
LAYOUT_WORDS = {".": "decimal-point", ",": "decimal-comma"}


class Notation(NamedTuple):
    # None if the table's opening has neither sign or both, so that either is taken where it is clear.
    decimal: str | None
    # Whether the other sign groups thousands.
    is_grouped: bool = False


def is_number(cell: str) -> bool:
    return len(cell) < 100 and bool(_NUMBER.fullmatch(cell))


def is_word(cell: str) -> bool:
    """Neither a number nor the lack of one."""
    return bool(cell) and not is_number(cell) and not is_lost_number(cell)


def is_lost_number(cell: str) -> bool:
    """What a program writes where a number should have been."""
    return len(cell) < 100 and bool(_NOT_FINITE.fullmatch(cell))


def find_notation(columns: list[list[str]], separator: str, request: Request) -> Notation:
    if request.stated.decimal:
        return Notation(request.stated.decimal, True)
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
        other = "." if sign == "," else ","
        raise request.refusal(
            f"{every[0]!r} may be a decimal or have its thousands grouped; if grouped, give "
            f"{request.settle('--layout', LAYOUT_WORDS[other], decimal=other)}, and if not, "
            f"{request.settle('--layout', LAYOUT_WORDS[sign], decimal=sign)}"
        )
    return Notation(sign)


def to_numbers(cells: "pd.Series[Any]", notation: Notation) -> NDArray[np.float64]:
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
