"""Tying frame numbers to UTC, and saying how far the tie can be trusted."""

import ctypes
import sys
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Literal, NamedTuple

# A file's time is "stated" by its sidecar or else "replayed": when it was read, not when it was recorded.
# "corrected" is an unsynchronised time, dated anew from a moment of the same boot when the clock was right.
Quality = Literal["synchronised", "corrected", "unsynchronised", "stated", "replayed"]

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_TIME_ERROR = 5
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


class TimeAnchor(NamedTuple):
    frame: int
    monotonic_ns: int
    utc_ns: int
    quality: Quality


def anchor_at(frame: int, monotonic_ns: int, *, live: bool) -> TimeAnchor:
    utc_ns = time.time_ns() - (time.monotonic_ns() - monotonic_ns)
    if not live:
        return TimeAnchor(frame, monotonic_ns, utc_ns, "replayed")
    return TimeAnchor(frame, monotonic_ns, utc_ns, "synchronised" if is_disciplined() else "unsynchronised")


def stated_anchor(start: datetime) -> TimeAnchor:
    return TimeAnchor(0, time.monotonic_ns(), 1000 * utc_in_microseconds(start), "stated")


def utc_from_microseconds(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


def utc_in_microseconds(moment: datetime) -> int:
    """A time with no zone is UTC."""
    return (moment.replace(tzinfo=moment.tzinfo or timezone.utc) - _EPOCH) // timedelta(microseconds=1)


def boot_id() -> str | None:
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else None


def is_disciplined() -> bool:
    """Whether NTP, chrony or GPS steers the kernel's clock. A zeroed `struct timex` only reads."""
    if sys.platform != "linux":
        return False
    state: int = ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512))
    return 0 <= state < _TIME_ERROR
