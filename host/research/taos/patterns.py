"""From camera frames to scattering patterns of one size and brightness: quality gate and polar unwrapping."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edge.console import progress
from edge.contracts.errors import PolarpulseError
from edge.contracts.sidecar import Origin, combined_origin, read_sidecar
from host.research.camera.images import SUFFIXES, Pixels, image_paths, read_frames

Array = NDArray[Any]

SIDE_PX = 128
MIN_SIDE_PX = 32
_BATCH = 128
_BIN_PX = 4
# Of a frame's variance, the share that must lie in structure larger than a bin. Noise alone gives 1/16.
_MIN_STRUCTURE = 0.5
_MAX_SATURATED_SHARE = 0.15
_MAX_LOST_ROWS_SHARE = 0.2


@dataclass(frozen=True)
class Patterns:
    # (patterns, SIDE_PX, SIDE_PX), from 0 for darkness to 1 for the brightest light. Half precision.
    images: Array
    # Why the gate refused a frame, or an empty string.
    defects: Array
    # The name of each one's folder.
    classes: Array
    files: Array
    pages: Array
    origin: Origin

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Any) -> "Patterns":
        columns = self.images, self.defects, self.classes, self.files, self.pages
        images, defects, classes, files, pages = (column[rows] for column in columns)
        return Patterns(images, defects, classes, files, pages, self.origin)

    @property
    def usable(self) -> "Patterns":
        return self[self.defects == ""]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))


def images_under(path: Path) -> list[Path]:
    """An image, the images in a folder or, if it has only class folders, those in them."""
    if path.is_dir() and not any(one.suffix.lower() in SUFFIXES for one in path.iterdir()):
        return [one for folder in _subfolders(path) or [path] for one in image_paths(folder)]
    return image_paths(path)


def read_classes(data: Path) -> Patterns:
    folders = _subfolders(data)
    if not folders:
        raise PolarpulseError(f"{data}: has no class folders; put each class's images in its own folder")
    return read_patterns([path for folder in folders for path in image_paths(folder)])


def read_patterns(paths: Sequence[Path]) -> Patterns:
    origins = {read_sidecar(folder / "patterns").origin for folder in {path.parent for path in paths}}

    def frames() -> Iterator[tuple[Pixels, Path, int]]:
        with progress("Reading", len(paths)) as advance:
            for path in paths:
                yield from ((frame, path, page) for page, frame in enumerate(read_frames(path), start=1))
                advance(1)

    return from_frames(frames(), combined_origin(origins))


def from_frames(frames: Iterable[tuple[Pixels, Path, int]], origin: Origin) -> Patterns:
    """Each frame comes with its file and its page in that."""
    rows = []
    for frame, path, page in frames:
        if min(frame.shape) < MIN_SIDE_PX:
            raise PolarpulseError(
                f"{path}: {frame.shape[1]} by {frame.shape[0]} pixels cannot show a pattern; "
                f"each side needs {MIN_SIDE_PX} or more"
            )
        image = _normalised(frame)
        rows.append((image.astype(np.float16), _defect(frame, image), path.parent.name, str(path), page))
    images, defects, classes, files, pages = map(np.array, zip(*rows, strict=True))
    return Patterns(images, defects, classes, files, pages, origin)


def _normalised(frame: Pixels) -> Array:
    """Offset, gain and bit depth drop out, and a few hot pixels do not set the scale."""
    resized = Image.fromarray(frame.astype(np.float32)).resize((SIDE_PX, SIDE_PX), Image.Resampling.BILINEAR)
    image = np.asarray(resized)
    dark, bright = np.quantile(binned(image, _BIN_PX), 0.05), np.quantile(image, 0.998)
    return np.asarray(np.clip((image - dark) / max(bright - dark, 1), -1, 1), np.float32)


def _defect(frame: Pixels, image: Array) -> str:
    signal_rows = np.flatnonzero(frame.max(axis=1) > frame.min(axis=1))
    if not len(signal_rows):
        return "empty"
    # A mask leaves flat rows above and below alike. A readout that broke off leaves them on one side.
    if abs(len(frame) - 1 - signal_rows[-1] - signal_rows[0]) > _MAX_LOST_ROWS_SHARE * len(frame):
        return "torn"
    # Against the frame's own maximum, because a 12-bit camera clips far below that of its file.
    if np.mean(frame == frame.max()) > _MAX_SATURATED_SHARE:
        return "saturated"
    return "empty" if binned(image, _BIN_PX).var() <= _MIN_STRUCTURE * image.var() else ""


def in_batches(transform: Callable[[Array], Array], images: Array) -> Array:
    """Bounds the memory that `transform` takes."""
    starts = range(0, len(images), _BATCH)
    return np.concatenate([transform(images[at : at + _BATCH].astype(np.float32)) for at in starts])


def binned(images: Array, side: int) -> Array:
    rows = sum(images[..., at::side, :] for at in range(side))
    return np.asarray(sum(np.asarray(rows)[..., at::side] for at in range(side)) / side**2)


def unwrap_polar(images: Array, radii: int, azimuths: int) -> Array:
    """The circle that fits in each image, as (images, radii, azimuths)."""
    cells = images.reshape(len(images), -1) @ _unwrapping(radii, azimuths)
    return np.asarray(cells).reshape(-1, radii, azimuths)


@cache
def _unwrapping(radii: int, azimuths: int) -> Any:
    """Each cell is the mean of the pixels under 8 by 8 points in it."""
    from scipy.sparse import csr_array

    out, around = np.indices((8 * radii, 8 * azimuths)).reshape(2, -1)
    points = SIDE_PX / 2 * (1 + 1j + (out + 0.5) / (8 * radii) * np.exp(2j * np.pi * around / (8 * azimuths)))
    pixels = points.imag.astype(int) * SIDE_PX + points.real.astype(int)
    cells = out // 8 * azimuths + around // 8
    weights = np.full(len(cells), 1 / 64, np.float32)
    return csr_array((weights, (pixels, cells)), (SIDE_PX**2, radii * azimuths))
