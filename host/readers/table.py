"""The raw table that every file format is reduced to, and the options with which a file is read."""

import json
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.acquire.recording import BLOCK_FRAMES
from edge.acquire.samples import Rails, delivered_type
from edge.contracts.archives import MAX_EXPANSION, TooLargeError
from edge.contracts.errors import PolarpulseError
from edge.contracts.sidecar import Sidecar, sidecar_path

# Column roles, the sample rate and the likely unit are inferred from this many rows.
HEAD_ROWS = 4096
MAX_COLUMNS = 1024
# An axis that is longer is likelier to hold pulses or samples than channels.
USUAL_CHANNELS = 16
MAX_WINDOW_SAMPLES = 1_000_000
# For arrays that a library can only load whole.
MAX_LOADED_BYTES = 2 << 30
_LISTED = 12


class NoSignalError(PolarpulseError):
    """The file is intact but holds no samples: it may be a note, or a list of settings."""


class SampleRate(NamedTuple):
    hz: float
    # Where the rate was found, as words for a message: "its header".
    source: str
    # The relative error that rounding allows. A card's clock is seldom more accurate than this default.
    tolerance: float = 1e-4

    def __str__(self) -> str:
        return f"{self.source} says {self.hz:.10g} Hz"

    def agrees_with(self, hz: float, in_any_time_unit: bool = False) -> bool:
        """Times without a unit may be in ms, us or ns rather than in the seconds that were assumed."""
        scales = (1, 1e3, 1e6, 1e9) if in_any_time_unit else (1,)
        return any(abs(self.hz - hz / scale) < self.tolerance * self.hz for scale in scales)


@dataclass
class Column:
    # Empty if the file gives none.
    name: str
    # Its first values. Text, in a column of ids.
    head: NDArray[Any]
    unit: str | None = None
    # Units per stored value, where the file states a scale that its library does not apply.
    gain: float | None = None
    rate: SampleRate | None = None
    rails: Rails | None = None


class RowBlock(NamedTuple):
    # (rows, chosen columns), laid out as a source's block.
    samples: NDArray[Any]
    # The column of times or ids, if one was asked for.
    key: NDArray[Any] | None = None
    # Each row's line, in a text file.
    lines: NDArray[np.int64] | None = None

    def place(self, row: int, rows_before: int) -> str:
        return f"row {rows_before + row + 1:,}" if self.lines is None else f"line {self.lines[row]}"


@dataclass
class RawTable:
    format: str
    columns: list[Column]
    # None if only reading it all would tell.
    rows: int | None
    # Takes the columns to read as samples, and the column of times or ids to read as the key.
    read: Callable[[list[int], int | None], Iterator[RowBlock]]
    sample_type: str
    # For segmented pulses: the offsets of the windows, or their length if all are equal.
    windows: NDArray[np.int64] | int | None = None
    array: str | None = None
    axes: tuple[str, ...] | None = None
    may_hold_time: bool = True
    # What the user should know of a file that is read all the same.
    warning: str | None = None


@dataclass(frozen=True)
class ReadOptions:
    """A file to read, and what the user has said about it."""

    path: Path
    # Its sidecar, with the command's options applied.
    sidecar: Sidecar
    # The instrument's channels, if there is one.
    wanted: tuple[str, ...] = ()
    # Commands that take a folder have no reading options, so their hints name only the sidecar.
    has_options: bool = True

    def error(self, cause: str) -> PolarpulseError:
        return PolarpulseError(f"{self.path}: {cause}")

    def no_signal(self, cause: str) -> NoSignalError:
        return NoSignalError(f"{self.path}: {cause}")

    def hint(self, option: str, value: object, **keys: object) -> str:
        """An option and the equivalent sidecar keys, for the end of an error message."""
        sidecar = f"{json.dumps(keys, ensure_ascii=False)} in {sidecar_path(self.path).name}"
        return f"{option} {shlex.quote(str(value))}, or {sidecar}" if self.has_options else sidecar

    def rate_hint(self, hz: float | str) -> str:
        hz = int(hz) if isinstance(hz, float) and hz.is_integer() else hz
        return self.hint("--rate", hz, sample_rate_hz=hz)

    def even_spacing_hint(self, hz: float | str) -> str:
        return f"if the rows are evenly spaced all the same, give {self.rate_hint(hz)}"

    def require_few_columns(self, count: int) -> None:
        if count > MAX_COLUMNS:
            raise self.error(
                f"has {count:,} columns, and the limit is {MAX_COLUMNS:,}; save a row per sample and a "
                "column per channel"
            )

    def require_short_window(self, samples: int, pulse: str = "each pulse") -> None:
        if samples > MAX_WINDOW_SAMPLES:
            raise self.error(
                f"{pulse} has over {MAX_WINDOW_SAMPLES:,} rows, the limit for a segmented pulse; save a "
                "continuous signal as (samples, channels), without ids"
            )

    def require_loadable(self, size_bytes: int) -> None:
        if size_bytes > MAX_LOADED_BYTES:
            raise self.error(
                f"holds {size_bytes >> 20:,} MB that must be loaded whole, and the limit is "
                f"{MAX_LOADED_BYTES >> 20:,} MB; save it as .npy, HDF5 or MATLAB -v7.3"
            )
        if size_bytes > max(MAX_LOADED_BYTES // 8, MAX_EXPANSION * self.path.stat().st_size):
            raise self.error(
                f"would unpack to {size_bytes >> 20:,} MB, and the limit is {MAX_EXPANSION} times its size; "
                "if it does hold a signal, save it uncompressed"
            )

    @contextmanager
    def translate_errors(self, kind: str) -> Iterator[None]:
        """The format libraries raise exceptions of nearly every class for a damaged file."""
        try:
            yield
        except (PolarpulseError, ImportError):
            raise
        except TooLargeError as error:
            raise self.error(str(error)) from None
        except Exception as error:
            reason = " ".join(str(error).split()) or type(error).__name__
            raise self.error(
                f"damaged, truncated or not {kind} ({reason:.150}); copy or save it again"
            ) from None


def format_list(items: Iterable[object]) -> str:
    shown = [f"{' '.join(str(item).split()):.200}" for item in items]
    more = f" and {len(shown) - _LISTED:,} more" if len(shown) > _LISTED else ""
    return ", ".join(shown[:_LISTED]) + more


def interleave(
    vectors: Sequence[NDArray[Any]], key: NDArray[Any] | None, lines: NDArray[np.int64] | None = None
) -> Iterator[RowBlock]:
    """Columns side by side, in blocks that stay in cache. Every block reuses the same buffer."""
    length = len(vectors[0])
    dtype = delivered_type(np.result_type(*vectors))
    block = np.empty((min(length, BLOCK_FRAMES), len(vectors)), dtype)
    for start in range(0, length, BLOCK_FRAMES):
        part, samples = slice(start, start + BLOCK_FRAMES), block[: length - start]
        for column, vector in enumerate(vectors):
            samples[:, column] = vector[part]
        yield RowBlock(samples, None if key is None else key[part], None if lines is None else lines[part])
