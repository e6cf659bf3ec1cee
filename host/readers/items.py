"""A table's rows as a source's items: a stream with its gaps, or the windows of segmented pulses."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.acquire.recording import check_gaps
from edge.acquire.source import Block, Gap, Windows
from host.readers.columns import ColumnRoles
from host.readers.plausibility import ROW_PER_PARTICLE
from host.readers.table import RawTable, ReadOptions, RowBlock, SampleRate
from host.readers.timebase import Timebase, TimebaseError


def items_of(
    table: RawTable,
    roles: ColumnRoles,
    read: Callable[[int | None], Iterator[RowBlock]],
    options: ReadOptions,
    rate: SampleRate | None,
) -> Iterator[Block | Gap | Windows]:
    """`read` takes the column to use as the key."""
    if isinstance(length := table.windows, int):
        return (
            Windows(rows.samples, np.arange(0, len(rows.samples) + 1, length, dtype=np.int64))
            for rows in read(None)
        )
    if isinstance(offsets := table.windows, np.ndarray):
        return _windows_by_key(_keyed_by_offsets(read(None), offsets), options)
    if roles.ids is not None:
        return _windows_by_key(read(roles.ids), options)
    if roles.segmented:
        return _windows_by_key(_keyed_by_offsets(read(None), np.zeros(1, np.int64)), options)
    if options.sidecar.gaps:
        return _with_sidecar_gaps(read(None), options)
    if roles.time is not None:
        return _with_time_gaps(read(roles.time), table, roles.time, options, rate)
    return (rows.samples for rows in read(None))


def _with_sidecar_gaps(blocks: Iterator[RowBlock], options: ReadOptions) -> Iterator[Block | Gap]:
    waiting, done = list(reversed(options.sidecar.gaps)), 0
    for rows in blocks:
        here = []
        while waiting and waiting[-1][0] <= done + len(rows.samples):
            position, lost = waiting.pop()
            here.append((position - done, lost))
        yield from _split_at_gaps(rows.samples, here)
        done += len(rows.samples)
    check_gaps(options.path, options.sidecar, False, done)


def _with_time_gaps(
    blocks: Iterator[RowBlock], table: RawTable, time: int, options: ReadOptions, rate: SampleRate | None
) -> Iterator[Block | Gap]:
    column, done = table.columns[time], 0
    timebase = Timebase(column.head)
    for rows in blocks:
        assert rows.key is not None
        try:
            lost = timebase.lost_before(rows.key)
        except TimebaseError as error:
            if not options.sidecar.sample_rate_hz:
                raise options.error(
                    f"{rows.place(error.row, done)}: column '{column.name or time + 1}' {error.cause}; "
                    + options.even_spacing_hint(rate.hz if rate else "HZ")
                ) from None
            lost = np.zeros(0, np.int64)
        yield from _split_at_gaps(rows.samples, [(int(row), int(lost[row])) for row in np.flatnonzero(lost)])
        done += len(rows.samples)


def _split_at_gaps(block: Block, gaps: list[tuple[int, int]]) -> Iterator[Block | Gap]:
    start = 0
    for row, lost in gaps:
        if row > start:
            yield block[start:row]
        yield Gap(lost)
        start = row
    if start < len(block):
        yield block[start:]


def _keyed_by_offsets(blocks: Iterator[RowBlock], offsets: NDArray[np.int64]) -> Iterator[RowBlock]:
    """The rows, with the number of their pulse as the key."""
    done = 0
    for rows in blocks:
        positions = done + np.arange(len(rows.samples))
        done += len(rows.samples)
        yield RowBlock(rows.samples, np.searchsorted(offsets, positions, "right") - 1)


def _windows_by_key(blocks: Iterator[RowBlock], options: ReadOptions) -> Iterator[Windows]:
    """Each run of rows with one key is a pulse."""
    seen: set[Any] = set()
    unfinished: NDArray[Any] | None = None
    last_id, done = None, 0
    for rows in blocks:
        assert rows.key is not None
        starts = np.flatnonzero(np.r_[not done or rows.key[0] != last_id, rows.key[1:] != rows.key[:-1]])
        ids = rows.key[starts].tolist()
        for start, name in zip(starts.tolist(), ids, strict=True):
            if name in seen:
                raise options.error(
                    f"{rows.place(start, done)}: id {name!r} comes back after other pulses; give each pulse "
                    "its own id, and keep its rows together"
                )
            seen.add(name)
        carried = rows.samples[:0] if unfinished is None else unfinished
        samples = np.concatenate([carried, rows.samples])
        offsets = np.unique(np.r_[0, starts + len(carried)]).astype(np.int64)
        ids = [last_id] * bool(done) + ids
        if len(offsets) > 1:
            yield _checked_windows(samples, offsets, ids, options)
        unfinished, last_id, done = samples[offsets[-1] :], ids[-1], done + len(rows.samples)
        options.require_short_window(len(unfinished), f"pulse {last_id!r}")
    if unfinished is not None:
        yield _checked_windows(unfinished, np.array([0, len(unfinished)], np.int64), [last_id], options)


def _checked_windows(
    samples: NDArray[Any], offsets: NDArray[np.int64], ids: list[Any], options: ReadOptions
) -> Windows:
    lengths = np.diff(offsets)
    if len(lengths) > 2 and lengths.max() == 1:
        raise options.error(ROW_PER_PARTICLE)
    if lengths.min() == 1:
        raise options.error(
            f"id {ids[lengths.argmin()]!r} has a single row, which is no pulse; remove it, or give a pulse's "
            "samples one id"
        )
    options.require_short_window(int(lengths.max()), f"pulse {ids[lengths.argmax()]!r}")
    return Windows(samples[: offsets[-1]], offsets)
