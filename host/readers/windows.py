"""Cutting rows into pulses: by a column of ids, by a list of offsets, or into equal lengths."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Windows
from host.readers.sheet import MAX_WINDOW_SAMPLES, Request, Rows


def equal_windows(chunks: Iterator[Rows], length: int) -> Iterator[Windows]:
    for rows in chunks:
        yield Windows(rows.samples, np.arange(0, len(rows.samples) + 1, length, dtype=np.int64))


def numbered(chunks: Iterator[Rows], offsets: NDArray[np.int64]) -> Iterator[Rows]:
    """The rows, with the number of their pulse as the key."""
    done = 0
    for rows in chunks:
        positions = np.arange(done, done := done + len(rows.samples))
        yield Rows(rows.samples, np.searchsorted(offsets, positions, "right") - 1)


def windows_by_id(chunks: Iterator[Rows], request: Request) -> Iterator[Windows]:
    """Each run of rows with one key is a pulse."""
    seen: set[Any] = set()
    unfinished: NDArray[Any] | None = None
    last_id, done = None, 0
    for rows in chunks:
        assert rows.key is not None
        starts = np.flatnonzero(np.r_[not done or rows.key[0] != last_id, rows.key[1:] != rows.key[:-1]])
        ids = rows.key[starts].tolist()
        for start, name in zip(starts.tolist(), ids, strict=True):
            if name in seen:
                raise request.refusal(
                    f"{rows.place(start, done)}: id {name!r} comes back after other pulses; give each pulse "
                    "its own id, and keep its rows together"
                )
            seen.add(name)
        carried = rows.samples[:0] if unfinished is None else unfinished
        samples = np.concatenate([carried, rows.samples])
        offsets = np.unique(np.r_[0, starts + len(carried)]).astype(np.int64)
        ids = [last_id] * bool(done) + ids
        if len(offsets) > 1:
            yield _checked(samples, offsets, ids, request)
        unfinished, last_id, done = samples[offsets[-1] :], ids[-1], done + len(rows.samples)
        require_short(len(unfinished), f"pulse {last_id!r}", request)
    if unfinished is not None:
        yield _checked(unfinished, np.array([0, len(unfinished)], np.int64), [last_id], request)


def require_short(samples: int, pulse: str, request: Request) -> None:
    if samples > MAX_WINDOW_SAMPLES:
        raise request.refusal(
            f"{pulse} has over {MAX_WINDOW_SAMPLES:,} rows, the limit for a cut pulse; save a continuous "
            "signal as (samples, channels), without ids"
        )


def _checked(samples: NDArray[Any], offsets: NDArray[np.int64], ids: list[Any], request: Request) -> Windows:
    lengths = np.diff(offsets)
    if lengths.min() == 1:
        raise request.refusal(
            f"id {ids[lengths.argmin()]!r} has a single row, which is no pulse; remove it, or give a pulse's "
            "samples one id"
        )
    require_short(int(lengths.max()), f"pulse {ids[lengths.argmax()]!r}", request)
    return Windows(samples[: offsets[-1]], offsets)
