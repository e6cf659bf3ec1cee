"""NI TDMS: a group's channels of one length and rate are a signal."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from nptdms import TdmsFile
from nptdms.base_segment import RawChannelDataChunk
from nptdms.common import toc_properties
from nptdms.log import log_manager
from numpy.typing import NDArray

from host.readers.array_picker import ArrayCatalogue, choose_arrays
from host.readers.arrays import LazyArray, vector_column
from host.readers.columns import is_axis
from host.readers.table import HEAD_ROWS, Column, RawTable, ReadOptions, RowBlock, interleave

_KIND = "TDMS"
# npTDMS loads each chunk whole, so files with larger chunks than this are read by `_slices`.
MAX_CHUNK_BYTES = 16 << 20
_SLICE_BYTES = 1 << 20
_UNFINISHED = (
    "Its last segment is unfinished, as after a crash or a partial copy. "
    "It is read as far as every channel goes."
)


def open_table(options: ReadOptions, stack: ExitStack) -> RawTable:
    # npTDMS's warnings would only repeat our error message.
    log_manager.set_level(logging.ERROR)
    with options.translate_errors(_KIND):
        # Given a path, it would trust a .tdms_index that may be stale.
        file = stack.enter_context(TdmsFile.open(stack.enter_context(options.path.open("rb"))))
        reader = _ChannelReader(file, options.path)
        catalogue, channels = _catalogue(file, reader, options)
        name, arrays = choose_arrays(catalogue)
        first, taken = arrays[0], {array.path for array in arrays}
        beside = (each for each in catalogue.arrays if (each.group, each.size) == (first.group, first.size))
        arrays = [each for each in beside if each.path not in taken and is_axis(vector_column(each))] + arrays
        columns = [vector_column(array) for array in arrays]
        sources = [channels[array.path] for array in arrays]
        if not any(column.rate or is_axis(column) for column in columns) and (
            timestamps := _timestamp_channel(sources[0], file)
        ):
            head = reader.head(timestamps, (slice(HEAD_ROWS),))
            columns, sources = [Column("time", head, "us"), *columns], [timestamps, *sources]

    def read(chosen: list[int], key: int | None) -> Iterator[RowBlock]:
        wanted = [sources[k] for k in (chosen if key is None else [*chosen, key])]
        left = first.size
        with options.translate_errors(_KIND):
            for uneven in reader.side_by_side(wanted):
                parts = [part[:left] for part in uneven]
                yield from interleave(parts[: len(chosen)], None if key is None else parts[-1])
                if not (left := left - len(parts[0])):
                    return

    warning = _UNFINISHED if file.file_status.incomplete_final_segment else None
    return RawTable(_KIND, columns, first.size, read, first.dtype.name, array=name, warning=warning)


def _length(channel: Any, file: Any) -> int:
    """Without the last values that the channels beside it lack, if the file ends amid their chunk."""
    status = file.file_status
    if not status.incomplete_final_segment or not (own := (status.channel_statuses or {}).get(channel.path)):
        return len(channel)
    beside = (status.channel_statuses.get(each.path) for each in file[channel.group_name].channels())
    shared = min(each.read_length for each in beside if each and each.expected_length == own.expected_length)
    return int(len(channel) - own.read_length + shared)


def _timestamp_channel(signal: Any, file: Any) -> Any:
    """The channel beside this one that holds the time of each sample, if there is one."""
    beside = (each for each in file[signal.group_name].channels() if each.dtype.kind == "M")
    return next((each for each in beside if _length(each, file) == _length(signal, file)), None)


def _as_numbers(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype("datetime64[us]").view(np.int64) if values.dtype.kind == "M" else values


def _catalogue(
    file: Any, reader: "_ChannelReader", options: ReadOptions
) -> tuple[ArrayCatalogue, dict[str, Any]]:
    catalogue, channels = ArrayCatalogue(_KIND, options, is_ordered=True), {}
    catalogue.describe("", file.properties)
    for group in file.groups():
        catalogue.describe(group.name, group.properties)
        for channel in group.channels():
            path = f"{group.name}/{channel.name}"
            properties, dtype, length = dict(channel.properties), channel.dtype, _length(channel, file)
            # LabVIEW fills in a step of 1 for data that came with no timing, and spectra step in hertz.
            if properties.get("wf_increment") == 1 or properties.get("wf_xunit_string") == "Hz":
                properties.pop("wf_increment", None)
            catalogue.describe(path, properties)
            if dtype.kind not in "iuf" or not length:
                catalogue.others.append(f"{path} ({dtype if length else 'empty'})")
                continue
            channels[path] = channel
            catalogue.add(LazyArray(path, (length,), dtype, partial(reader.head, channel), parent=group.name))
            if properties.get("DecimationLevel"):
                catalogue.previews.add(path)
    return catalogue, channels


class _ChannelReader:
    def __init__(self, file: Any, path: Path) -> None:
        self._file, self._path = file, path
        self._segments = file._reader._segments
        self._is_sliced = any(map(_is_large, self._segments)) and not any(
            segment.toc_mask & toc_properties["kTocDAQmxRawData"] for segment in self._segments
        )

    def head(self, channel: Any, index: tuple[slice, ...]) -> NDArray[Any]:
        """A stretch of the channel's first rows."""
        parts, rows = [], 0
        for part in self._chunks(channel):
            parts.append(part[:HEAD_ROWS].copy())
            if (rows := rows + len(part)) >= HEAD_ROWS:
                break
        return np.concatenate(parts)[index]

    def side_by_side(self, channels: list[Any]) -> Iterator[list[NDArray[Any]]]:
        paths = [channel.path for channel in channels]
        if not self._is_sliced and all(_has_equal_counts(segment, paths) for segment in self._segments):
            for chunk in self._file.data_chunks():
                parts = [_as_numbers(chunk[channel.group_name][channel.name][:]) for channel in channels]
                if len(parts[0]):
                    yield parts
            return
        streams = [filter(len, self._chunks(channel)) for channel in channels]
        parts = [np.empty(0)] * len(channels)
        while True:
            parts = [
                part if len(part) else next(stream, part) for part, stream in zip(parts, streams, strict=True)
            ]
            if not (rows := min(map(len, parts))):
                return
            yield [part[:rows] for part in parts]
            parts = [part[rows:] for part in parts]

    def _chunks(self, channel: Any) -> Iterator[NDArray[Any]]:
        if not self._is_sliced or channel.dtype.kind == "M":
            return (_as_numbers(chunk[:]) for chunk in channel.data_chunks())
        return (
            channel._scale_data(RawChannelDataChunk.channel_data(raw)) for raw in self._slices(channel.path)
        )

    def _slices(self, path: str) -> Iterator[NDArray[Any]]:
        """A channel's unscaled values, read at the offsets that npTDMS found."""
        with self._path.open("rb") as file:
            for segment in self._segments:
                for offset, count, stride, dtype in _runs(segment, path):
                    step = max(1, _SLICE_BYTES // stride)
                    for start in range(0, count, step):
                        rows = min(step, count - start)
                        file.seek(offset + start * stride)
                        content = file.read((rows - 1) * stride + dtype.itemsize)
                        yield np.ndarray(rows, dtype, content, strides=(stride,))


def _with_data(segment: Any) -> list[Any]:
    return [each for each in segment.ordered_objects if each.has_data]


def _is_interleaved(segment: Any) -> bool:
    return bool(segment.toc_mask & toc_properties["kTocInterleavedData"])


def _is_large(segment: Any) -> bool:
    chunks = 1 if _is_interleaved(segment) else max(segment.num_chunks, 1)
    return bool(segment.next_segment_pos - segment.data_position > chunks * MAX_CHUNK_BYTES)


def _has_equal_counts(segment: Any, paths: list[str]) -> bool:
    counts = {each.path: each.number_values for each in _with_data(segment)}
    return len({counts.get(path, 0) for path in paths}) == 1


def _runs(segment: Any, path: str) -> Iterator[tuple[int, int, int, np.dtype[Any]]]:
    """The offset, count, stride and type of each run of this channel's values in a segment."""
    objects = _with_data(segment)
    place = next((k for k, each in enumerate(objects) if each.path == path), None)
    if place is None:
        return
    own, last = objects[place], segment.final_chunk_lengths_override
    order: Any = ">" if segment.toc_mask & toc_properties["kTocBigEndian"] else "<"
    dtype, whole = np.dtype(own.data_type.nptype).newbyteorder(order), segment.num_chunks - (last is not None)
    rest = last.get(path, 0) if last else 0
    if _is_interleaved(segment):
        sizes = [each.data_type.size for each in objects]
        yield segment.data_position + sum(sizes[:place]), whole * own.number_values + rest, sum(sizes), dtype
        return
    sizes = [each.data_size for each in objects]
    for chunk in range(whole):
        offset = segment.data_position + chunk * sum(sizes) + sum(sizes[:place])
        yield offset, own.number_values, dtype.itemsize, dtype
    if rest:
        before = sum(last.get(each.path, 0) * each.data_type.size for each in objects[:place])
        yield segment.data_position + whole * sum(sizes) + before, rest, dtype.itemsize, dtype
