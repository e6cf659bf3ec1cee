"""Folders of images with known particles, and the augmented tiles that the networks train on."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from edge.contracts.errors import PolarpulseError
from edge.contracts.sidecar import Origin, combined_origin
from host.export.files import write_tables
from host.research.camera.images import image_paths, read_image
from host.research.defocus.anchors import Circles
from host.research.defocus.preprocess import FloatImage, compress, mostly_dark, normalise

TRUTH_FILE = "truth.csv"
CIRCLE_COLUMNS = ("x_px", "y_px", "diameter_px")

LabelledImage = tuple[NDArray[Any], Circles]

_VOTING_IMAGES = 9


@dataclass(frozen=True)
class ImageDataset:
    folder: Path
    truth: dict[Path, Circles]
    origin: Origin

    def images(self, part: slice = slice(None)) -> Iterator[LabelledImage]:
        return ((read_image(path), circles) for path, circles in list(self.truth.items())[part])


def read_dataset(folder: Path) -> ImageDataset:
    """An image that the table does not name holds no particles."""
    table, paths = folder / TRUTH_FILE, image_paths(folder)
    if not table.is_file():
        raise PolarpulseError(f"{folder}: has no {TRUTH_FILE}; `hw-sim defocused` writes such a folder")
    circles, origins = defaultdict(list), set()
    for row, numbers in read_rows(table, CIRCLE_COLUMNS):
        if numbers[2] <= 0:
            raise PolarpulseError(f"{table}: a particle of {row['file']} has a diameter of {numbers[2]:g}")
        circles[row["file"]].append(numbers)
        origins.add(row.get("origin"))
    if absent := circles.keys() - {path.name for path in paths}:
        raise PolarpulseError(f"{table}: names {min(absent)!r}, which is not an image in that folder")
    truth = {path: np.reshape(circles[path.name], (-1, 3)) for path in paths}
    return ImageDataset(folder, truth, combined_origin(origins))


def write_dataset(folder: Path, images: Iterable[tuple[str, LabelledImage]], origin: Origin) -> None:
    def tables() -> Iterator[pa.Table]:
        for name, (pixels, circles) in images:
            Image.fromarray(pixels).save(folder / name)
            columns = dict(zip(CIRCLE_COLUMNS, circles.T, strict=True))
            rows = len(circles)
            yield pa.table({"file": pa.repeat(name, rows), **columns, "origin": pa.repeat(origin, rows)})

    folder.mkdir(parents=True, exist_ok=True)
    write_tables(tables(), folder / TRUTH_FILE)


def read_rows(table: Path, numeric: tuple[str, ...]) -> list[tuple[dict[str, str], list[float]]]:
    """Each row of a CSV file that has a `file` column, with the values of its `numeric` columns."""
    wanted = ("file", *numeric)
    try:
        lines = table.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise PolarpulseError(f"{table}: not UTF-8 text; save it as CSV in UTF-8") from None
    first, separator, names = _header(table, lines, wanted)
    rows = []
    for number, cells in enumerate(csv.reader(lines[first:], delimiter=separator), first + 1):
        if not "".join(cells).strip():
            continue
        row = dict(zip(names, map(str.strip, cells), strict=False))
        try:
            # A spreadsheet that separates with something else may use the comma as its decimal mark.
            values = [float(row[name].replace(",", "." if separator != "," else ",")) for name in numeric]
        except (KeyError, ValueError):
            values = [np.nan]
        if not np.isfinite(values).all() or not row.get("file") or any(cells[len(names) :]):
            raise PolarpulseError(
                f"{table}: line {number} should hold a file and a number for {', '.join(numeric)}"
            )
        rows.append((row, values))
    return rows


def _header(table: Path, lines: list[str], wanted: tuple[str, ...]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:20], 1):
        for separator in ",;\t":
            names = [name.strip().strip('"').lower() for name in line.split(separator)]
            if all(names.count(name) == 1 for name in wanted):
                return number, separator, names
    raise PolarpulseError(f"{table}: expected a header with the columns {', '.join(wanted)}, once each")


@dataclass(frozen=True)
class TrainingPlan:
    steps: int
    width: int = 32
    tile_px: int = 128
    seed: int = 0


@dataclass(frozen=True)
class TrainingImage:
    inputs: NDArray[np.float16]
    circles: Circles


def training_images(images: Iterable[LabelledImage]) -> list[TrainingImage]:
    """The first images decide the contrast of all, since one that is nearly empty may mislead."""
    rest = iter(images)
    first = list(islice(rest, _VOTING_IMAGES))
    dark = mostly_dark(pixels for pixels, _ in first)
    return [
        TrainingImage(compress(normalise(pixels, dark)).astype(np.float16), circles)
        for pixels, circles in chain(first, rest)
    ]


def random_tiles(
    images: list[TrainingImage], count: int, side_px: int, rng: np.random.Generator
) -> tuple[FloatImage, list[Circles]]:
    """(count, side, side, 1) inputs, turned and mirrored at random, and the circles centred in each."""
    tiles, labels = np.empty((count, side_px, side_px, 1), np.float32), []
    for at, which in enumerate(rng.integers(len(images), size=count)):
        image = images[which]
        top, left = (rng.integers(side - side_px + 1) for side in image.inputs.shape)
        tile = image.inputs[top : top + side_px, left : left + side_px]
        circles = image.circles - [left, top, 0]
        circles = circles[(np.abs(circles[:, :2] - (side_px - 1) / 2) <= side_px / 2).all(axis=1)]
        for axis in (0, 1):
            if rng.random() < 0.5:
                tile = np.flip(tile, 1 - axis)
                circles[:, axis] = side_px - 1 - circles[:, axis]
        if rng.random() < 0.5:
            tile, circles = tile.T, circles[:, [1, 0, 2]]
        tiles[at, ..., 0] = tile
        labels.append(circles)
    return tiles, labels
