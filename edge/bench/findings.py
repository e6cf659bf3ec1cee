"""What one of the doctor's checks found."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    found: str
    # Given with every warning and failure.
    fix: str | None = None


def from_message(check: str, message: object, fix: str, status: Status = "failed") -> Finding:
    """Errors and notices read "cause; fix". `fix` serves for one that gives only the cause."""
    cause, _, own_fix = str(message).partition("; ")
    return Finding(check, status, cause, own_fix or fix)
