"""Particle tracking velocimetry: a row for each particle, linked by the Crocker-Grier method of trackpy."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from edge.console import progress
from edge.contracts.documents import read_json
from edge.contracts.errors import PolarpulseError
from host.research.camera.images import image_paths, read_frames
from host.research.defocus.dataset import CIRCLE_COLUMNS
from host.research.defocus.depth import DepthCalibration, Side
from host.research.defocus.detector import Detector

# Only linking imports pandas and trackpy, which are slow to load.
if TYPE_CHECKING:
    import pandas as pd

# A particle may go unseen for this many frames, as it does while another covers it.
_MEMORY_FRAMES = 2
# Particles that outrun the search are linked by chance or not at all. With fewer linked, all are suspect.
_MIN_LINKED_SHARE = 0.6
# Of the search range: by how much a step may differ from the last. Chance links seldom agree so well.
_MAX_CHANGE_OF_STEP = 0.3


def particle_tables(
    images: Path, detector: Detector, calibration_file: Path | None = None, side: Side | None = None
) -> Iterator[pa.Table]:
    """A table for each frame of a file or folder, even if it is empty."""
    calibration = curve = None
    if calibration_file:
        calibration = read_json(DepthCalibration, calibration_file)
        curve = calibration.curve_for(side, detector, calibration_file)
    elif side:
        raise PolarpulseError("--side: has no effect without --calibration; give both or neither")
    paths, frame = image_paths(images), 0
    with progress("Detecting", len(paths)) as advance:
        for path in paths:
            for pixels in read_frames(path):
                found = detector(pixels)
                columns = dict(zip((*CIRCLE_COLUMNS, "score"), found.round(3).T, strict=True))
                if calibration and curve:
                    if pixels.shape != calibration.image_px:
                        raise PolarpulseError(
                            f"{path}: has {pixels.shape} rows and columns, but {calibration_file} is for "
                            f"{calibration.image_px}; calibrate with the same part of the sensor"
                        )
                    depths_um = curve.depths_um(found, calibration.image_px)
                    columns["z_um"] = pa.array(depths_um.round(3), from_pandas=True)
                labels = {
                    "frame": np.full(len(found), frame),
                    "file": pa.repeat(path.name, len(found)),
                    "model_id": pa.repeat(detector.model.bundle.model_id, len(found)),
                    "model_origin": pa.repeat(detector.manifest.origin, len(found)),
                }
                yield pa.table(columns | labels)
                frame += 1
            advance(1)


def link_tracks(
    particles: pa.Table, max_step_px: float, frame_rate_hz: float | None, pixel_um: float | None
) -> pa.Table:
    """Add `track`, and velocities in the units that are known. A doubtful link gives none."""
    table = particles.to_pandas()
    added = {"track": _track_numbers(table, max_step_px).sort_index()}
    length, period = "um" if pixel_um else "px", "s" if frame_rate_hz else "frame"
    time = table["frame"] / (frame_rate_hz or 1)
    positions = {f"v{axis}_{length}": table[f"{axis}_px"] * (pixel_um or 1) for axis in "xy"}
    if "z_um" in table:
        positions["vz_um"] = table["z_um"]
    if frame_rate_hz:
        added["time_s"] = time

    def change(values: "pd.Series[float]") -> "pd.Series[float]":
        """Across both neighbours in the track, or to the only one at its ends."""
        along = values.groupby(added["track"])
        first, last = along.cumcount() == 0, along.cumcount(ascending=False) == 0
        return along.shift(-1).mask(last, values) - along.shift(1).mask(first, values)

    is_consistent = _is_consistent(table, added["track"], max_step_px)
    for name, at in positions.items():
        added[f"{name}_per_{period}"] = (change(at) / change(time)).round(4).where(is_consistent)
    for name, values in added.items():
        particles = particles.append_column(name, pa.array(values))
    return particles.sort_by("track")


def _is_consistent(
    particles: "pd.DataFrame", track: "pd.Series[Any]", max_step_px: float
) -> "pd.Series[Any]":
    """Whether the steps to and from each particle agree, or at a track's end the two nearest."""
    frame = particles["frame"]
    steps = particles[["x_px", "y_px"]].groupby(track).diff().div(frame.groupby(track).diff(), axis=0)
    is_linked = steps["x_px"].notna()
    if frame.nunique() < 2:
        return is_linked
    change = np.hypot(*(steps.groupby(track).shift(-1) - steps).to_numpy().T)
    along = steps.assign(change=change)["change"].groupby(track)
    is_consistent = along.ffill().groupby(track).bfill() <= _MAX_CHANGE_OF_STEP * max_step_px
    if frame.nunique() == 2:
        is_consistent |= track.duplicated(keep=False)
    linked_share = (is_linked & is_consistent)[frame > frame.min()].mean()
    if linked_share < _MIN_LINKED_SHARE:
        raise PolarpulseError(
            f"--max-step-px: only {linked_share:.0%} of the particles can be followed in steps of up to "
            f"{max_step_px:g} px, so velocities would be wrong; raise it, or film faster"
        )
    return is_consistent


def _track_numbers(particles: "pd.DataFrame", max_step_px: float) -> "pd.Series[Any]":
    import trackpy

    if particles.empty:
        return particles["frame"]
    trackpy.quiet()
    try:
        # Diameter is the third coordinate, which keeps apart particles that cross at different depths.
        linked = trackpy.link(
            particles, max_step_px, list(CIRCLE_COLUMNS), memory=_MEMORY_FRAMES, link_strategy="recursive"
        )
    except trackpy.SubnetOversizeException:
        raise PolarpulseError(
            f"--max-step-px: too many particles lie within {max_step_px:g} px of each other to be linked; "
            "lower it, or film faster"
        ) from None
    numbers: pd.Series[Any] = linked["particle"]
    return numbers
