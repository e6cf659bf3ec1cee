"""What every format is reduced to: columns of numbers, with whatever the file says about them."""

import json
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.acquire.recording import BLOCK_FRAMES
from edge.acquire.samples import Rails, delivered_type
from edge.contracts.archives import MAX_EXPANSION, TooLargeError
from edge.contracts.errors import PolarpulseError
from edge.contracts.sidecar import Sidecar, sidecar_path

# Roles, the rate and the likely unit are judged on so many rows.
OPENING_ROWS = 4096
MAX_COLUMNS = 1024
MAX_WINDOW_SAMPLES = 1_000_000
# Of an array that its library can only load whole.
MAX_LOADED_BYTES = 2 << 30
_LISTED = 12


class NoSignalError(PolarpulseError):
    """The file is sound but holds no samples, as notes and settings do not."""


class Rate(NamedTuple):
    hz: float
    # What says so, such as "its header".
    source: str
    # How far off rounding may have put it, as a share. A card's clock is seldom nearer than this default.
    tolerance: float = 1e-4


@dataclass
class Column:
    # Empty if the file gives none.
    name: str
    # Its first values. Text, in a column of ids.
    opening: NDArray[Any]
    unit: str | None = None
    # Units per stored value, where the file states a scale that its library does not apply.
    gain: float | None = None
    rate: Rate | None = None
    rails: Rails | None = None


class Rows(NamedTuple):
    # (rows, the columns asked for), as a source's block.
    samples: NDArray[Any]
    # The column of times or ids, if one was asked for.
    key: NDArray[Any] | None = None
    # Each row's line, in a text file.
    lines: NDArray[np.int64] | None = None

    def place(self, row: int, rows_before: int) -> str:
        return f"row {rows_before + row + 1:,}" if self.lines is None else f"line {self.lines[row]}"


@dataclass
class Sheet:
    format: str
    columns: list[Column]
    # None if only reading it all would tell.
    rows: int | None
    # Takes the columns wanted as samples, and the one wanted as the key.
    read: Callable[[list[int], int | None], Iterator[Rows]]
    sample_type: str
    # Where each cut pulse starts and the last ends, or the rows of each if all are alike.
    windows: NDArray[np.int64] | int | None = None
    array: str | None = None
    axes: tuple[str, ...] | None = None
    # Whether a column may turn out to be time.
    may_hold_time: bool = True
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    """A file, and what is known of it from outside."""

    path: Path
    stated: Sidecar
    # The instrument's channels, if there is one.
    wanted: tuple[str, ...] = ()
    # Whether the command has options for reading, as those that take a folder have not.
    has_options: bool = True

    def refusal(self, cause: str) -> PolarpulseError:
        return PolarpulseError(f"{self.path}: {cause}")

    def settle(self, option: str, value: object, **keys: object) -> str:
        """The two ways to say the same thing, for the end of a message."""
        sidecar = f"{json.dumps(keys, ensure_ascii=False)} in {sidecar_path(self.path).name}"
        return f"{option} {shlex.quote(str(value))}, or {sidecar}" if self.has_options else sidecar

    def require_few_columns(self, count: int) -> None:
        if count > MAX_COLUMNS:
            raise self.refusal(
                f"has {count:,} columns, and the limit is {MAX_COLUMNS:,}; save a row per sample and a "
                "column per channel"
            )

    def require_loadable(self, size_bytes: int) -> None:
        if size_bytes > MAX_LOADED_BYTES:
            raise self.refusal(
                f"holds {size_bytes >> 20:,} MB that must be loaded whole, and the limit is "
                f"{MAX_LOADED_BYTES >> 20:,} MB; save it as .npy, HDF5 or MATLAB -v7.3"
            )
        if size_bytes > max(MAX_LOADED_BYTES // 8, MAX_EXPANSION * self.path.stat().st_size):
            raise self.refusal(
                f"would unpack to {size_bytes >> 20:,} MB, and the limit is {MAX_EXPANSION} times its size; "
                "if it does hold a signal, save it uncompressed"
            )

    @contextmanager
    def library(self, kind: str) -> Iterator[None]:
        """The formats' libraries answer a damaged file with exceptions of nearly every class."""
        try:
            yield
        except (PolarpulseError, ImportError):
            raise
        except TooLargeError as error:
            raise self.refusal(str(error)) from None
        except Exception as error:
            reason = " ".join(str(error).split()) or type(error).__name__
            raise self.refusal(
                f"damaged, truncated or not {kind} ({reason:.150}); copy or save it again"
            ) from None


def listed(items: Iterable[object]) -> str:
    shown = [f"{' '.join(str(item).split()):.200}" for item in items]
    more = f" and {len(shown) - _LISTED:,} more" if len(shown) > _LISTED else ""
    return ", ".join(shown[:_LISTED]) + more


def interleave(
    vectors: Sequence[NDArray[Any]], key: NDArray[Any] | None, lines: NDArray[np.int64] | None = None
) -> Iterator[Rows]:
    """Columns side by side, in blocks that stay in cache. Every block is the same memory."""
    length = len(vectors[0])
    dtype = delivered_type(np.result_type(*vectors))
    block = np.empty((min(length, BLOCK_FRAMES), len(vectors)), dtype)
    for start in range(0, length, BLOCK_FRAMES):
        part, samples = slice(start, start + BLOCK_FRAMES), block[: length - start]
        for column, vector in enumerate(vectors):
            samples[:, column] = vector[part]
        yield Rows(samples, None if key is None else key[part], None if lines is None else lines[part])
