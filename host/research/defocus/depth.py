"""Depth from diameter, as in defocusing PTV, calibrated on a stack of images at known depths."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt, model_validator
from scipy.optimize import least_squares

from edge.console import progress
from edge.contracts.documents import StrictModel
from edge.contracts.errors import PolarpulseError
from host.research.camera.images import read_frames
from host.research.defocus.anchors import Circles
from host.research.defocus.dataset import read_rows
from host.research.defocus.detector import Detector

# Of focus: towards larger or smaller z.
Side = Literal["above", "below"]

_MIN_DEPTHS = 3
_MIN_SHARE_FOUND = 1 / 3
_MIN_GROWTH_PX = 1.5
# A curve is continued beyond its far end by this share of its range of diameters.
_EXTRAPOLATION = 0.15
# It cannot be continued towards focus, where it flattens, so there it allows only for a diameter's scatter.
_SCATTER_PX = 1.0
_MIN_PLACES_FOR_FIELD = 30


class DepthCurve(StrictModel):
    """One side of focus, outwards from it."""

    diameter_px: tuple[float, ...]
    z_um: tuple[float, ...]
    # Tilt and curvature of the field: um to add for 1, x, y, xy, x^2 and y^2, with x and y from -1 to 1.
    field_um: tuple[float, float, float, float, float, float] = (0, 0, 0, 0, 0, 0)

    @model_validator(mode="after")
    def _check_rising(self) -> "DepthCurve":
        if not 2 <= len(self.z_um) == len(self.diameter_px) or min(np.diff(self.diameter_px)) <= 0:
            raise ValueError("needs two or more rising diameters, and a depth for each")
        return self

    def depths_um(self, circles: Circles, image_px: tuple[int, int]) -> NDArray[np.float64]:
        """NaN for a diameter well outside those of the stack."""
        diameter, z = np.array(self.diameter_px), np.array(self.z_um)
        slack, middle = _EXTRAPOLATION * np.ptp(diameter), (len(z) - 1) // 2
        beyond = z[-1] + slack * (z[-1] - z[middle]) / (diameter[-1] - diameter[middle])
        knots = [diameter[0] - min(slack, _SCATTER_PX), *diameter, diameter[-1] + slack], [z[0], *z, beyond]
        depths = np.interp(circles[:, 2], *knots, left=np.nan, right=np.nan)
        return np.asarray(depths + _field_terms(circles, image_px) @ self.field_um)


class DepthCalibration(StrictModel):
    # Detectors differ slightly in what they call a diameter.
    model_id: str
    binning: PositiveInt | None
    image_px: tuple[PositiveInt, PositiveInt]  # Rows and columns.
    sides: dict[Side, DepthCurve]

    def curve_for(self, side: Side | None, detector: Detector, source: Path) -> DepthCurve:
        if (self.model_id, self.binning) != (detector.model.bundle.model_id, detector.binning):
            binning = f"--binning {self.binning}" if self.binning else "no --binning"
            raise PolarpulseError(
                f"{source}: made with model {self.model_id} and {binning}; use those, or calibrate again"
            )
        if side is None and len(self.sides) == 1:
            return next(iter(self.sides.values()))
        if side is None:
            raise PolarpulseError(
                f"{source}: the stack passes through focus, so each diameter fits two depths; "
                "say where the particles are with --side above (larger z) or --side below"
            )
        if side not in self.sides:
            raise PolarpulseError(f"{source}: the stack has no images {side} focus; leave out --side")
        return self.sides[side]


def stack_images(table: Path) -> Iterator[tuple[float, NDArray[Any]]]:
    """The depths and images that a table of `file` and `z_um` names, relative to its own folder.

    A file of several pages has a row for each, in their order.
    """
    rows, depths = read_rows(table, ("z_um",)), defaultdict(list)
    for row, (z_um,) in rows:
        depths[table.parent / row["file"].replace("\\", "/")].append(z_um)
    with progress("Calibrating", len(rows)) as advance:
        for path, own in depths.items():
            for z_um, pixels in zip_longest(own, read_frames(path)):
                if z_um is None or pixels is None:
                    raise PolarpulseError(
                        f"{table}: needs one row for each frame of {path.name}, which has "
                        f"{'more' if z_um is None else 'fewer'} than {len(own)}"
                    )
                yield z_um, pixels
                advance(1)


def calibrate_depth(
    stack: Iterable[tuple[float, NDArray[Any]]], detector: Detector, source: Path
) -> tuple[DepthCalibration, float]:
    """Also returns the scatter of the stack's own particles about the curves, as a robust deviation in um."""
    rows, shapes = [np.empty((0, 4))], set()
    for z_um, pixels in stack:
        found = detector(pixels)
        rows.append(np.column_stack([found[:, :3], np.full(len(found), z_um)]))
        shapes.add(pixels.shape)
    if len(shapes) > 1:
        raise PolarpulseError(f"{source}: its images differ in size; take the whole stack with one setting")
    particles = np.concatenate(rows)
    depths, counts = np.unique(particles[:, 3], return_counts=True)
    # Where the particles have faded or outgrown the detector, a few specks would pass for the focus.
    depths = depths[counts >= _MIN_SHARE_FOUND * np.median(counts)] if len(depths) else depths
    if len(depths) < _MIN_DEPTHS:
        raise PolarpulseError(
            f"{source}: particles were found at {len(depths)} depths; {_MIN_DEPTHS} or more are needed"
        )
    image_px = shapes.pop()
    medians = np.array([np.median(particles[particles[:, 3] == z, 2]) for z in depths])
    focus = int(medians.argmin())
    outwards: dict[Side, slice] = {"below": slice(focus, None, -1), "above": slice(focus, None)}
    sides, residuals = {}, []
    for side, part in outwards.items():
        diameter, z = medians[part], depths[part]
        if diameter.max() - diameter[0] >= _MIN_GROWTH_PX:
            rising = np.diff(np.maximum.accumulate(diameter), prepend=0) > 0
            curve = DepthCurve(diameter_px=diameter[rising].tolist(), z_um=z[rising].tolist())
            own = particles[np.isin(particles[:, 3], z)]
            sides[side] = _with_field(curve, own, image_px)
            residuals.append(sides[side].depths_um(own, image_px) - own[:, 3])
    if not sides:
        raise PolarpulseError(f"{source}: the diameter hardly changes with z_um; move the stage further")
    calibration = DepthCalibration(
        model_id=detector.model.bundle.model_id, binning=detector.binning, image_px=image_px, sides=sides
    )
    return calibration, float(1.4826 * np.nanmedian(np.abs(np.concatenate(residuals))))


def _with_field(curve: DepthCurve, particles: NDArray[np.float64], image_px: tuple[int, int]) -> DepthCurve:
    """A few particles, or many in one corner, say nothing of the rest of the field, which is left flat."""
    residual = particles[:, 3] - curve.depths_um(particles, image_px)
    is_known = np.isfinite(residual)
    terms, residual = _field_terms(particles, image_px)[is_known], residual[is_known]
    if len(np.unique(np.floor(4 * terms[:, 1:3]), axis=0)) < _MIN_PLACES_FOR_FIELD:
        return curve
    scale_um = float(np.median(np.abs(residual))) + 1e-6
    field = least_squares(lambda um: terms @ um - residual, np.zeros(6), loss="soft_l1", f_scale=scale_um).x
    return curve.model_copy(update={"field_um": tuple(field.tolist())})


def _field_terms(circles: Circles, image_px: tuple[int, int]) -> NDArray[np.float64]:
    x, y = (2 * circles[:, :2] / image_px[::-1] - 1).T
    return np.column_stack([np.ones_like(x), x, y, x * y, x * x, y * y])
